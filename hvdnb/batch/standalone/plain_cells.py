"""The process that stands in for the notebook's kernel, beside rank 0.

In rank 0 itself, a plain cell's seeds, Keras settings and fits would set it apart from the others.
"""

import builtins
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any

from hvdnb import serialization
from hvdnb.batch import main_module
from hvdnb.client import scattering
from hvdnb.errors import CellError
from hvdnb.serialization import variables
from hvdnb.system.logs import log, log_to_stderr
from hvdnb.system.processes import die_with_parent, python_command
from hvdnb.toolchain.mpi.mpiexec import outside_any_job
from hvdnb.worker import stacks

Packed = list[bytearray]


class Finish(Exception):
    """A plain cell has called sys.exit(0)."""


def pack(values: dict[str, Any]) -> Packed:
    return [bytearray(part) for part in serialization.pack(values)]


def display(*values: Any, **options: Any) -> None:
    from IPython.display import display

    display(*values, **options)


class PlainCells:
    """Rank 0's handle on that process."""

    def __init__(self, path: str, environment: dict[str, str]) -> None:
        self._line, far_end = Pipe()
        slurm = {name: value for name, value in environment.items() if name.startswith("SLURM_")}
        self._process = subprocess.Popen(
            python_command(__name__, far_end.fileno(), path, *sys.argv[1:]),
            pass_fds=[far_end.fileno()],
            env=outside_any_job(environment) | slurm | {"MPLBACKEND": "agg"},
            stdin=subprocess.DEVNULL,
        )
        far_end.close()

    def ask(self, operation: str, *arguments: Any) -> Any:
        """Calls that method of `_Kernel`."""
        try:
            self._line.send((operation, arguments))
            answer, error = self._line.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            raise CellError(f"The process of the plain cells ended with status {status}.") from None
        if error:
            raise error
        return answer

    def close(self) -> None:
        self._line.close()
        self._process.wait()


class _Kernel:
    def __init__(self, path: str) -> None:
        self._path = path
        self._first_environment = dict(os.environ)
        self._namespace = main_module.new_main(__file__=path)
        self._parts: list[dict[str, Any]] = []

    def run(self, code: str, first_line: int, show: bool = True) -> None:
        main_module.run_cell(code, self._path, first_line, self._namespace, show)

    def changed_variables(self) -> dict[str, str]:
        return dict(os.environ.items() - self._first_environment.items())

    def surroundings(self) -> tuple[str, list[str]]:
        return os.getcwd(), [entry for entry in sys.path if isinstance(entry, str)]

    def pack(self, names: list[str]) -> Packed:
        return pack(self._pick(names))

    def split(self, names: list[str], ranks: int) -> None:
        self._parts = scattering.split(self._pick(names), ranks)

    def next_part(self) -> Packed:
        return pack(self._parts.pop(0))

    def receive(self, packed: Packed) -> None:
        self._parts.append(serialization.unpack(packed))

    def bind(self, manner: str) -> None:
        """Defines what has been received: `one` rank's, as a `list` by rank, or `joined`."""
        parts, self._parts = self._parts, []
        for name in parts[0]:
            values = [part[name] for part in parts]
            bound = variables.last_name(name)
            if manner == "joined":
                self._namespace[bound] = scattering.join(name, values)
            else:
                self._namespace[bound] = values if manner == "list" else values[0]

    def _pick(self, names: list[str]) -> dict[str, Any]:
        remedy = "Define it in an earlier cell."
        return variables.pick(self._namespace, names, "in the plain cells", remedy)


def _serve(line: Connection, kernel: _Kernel) -> None:
    while True:
        try:
            operation, arguments = line.recv()
        except EOFError:
            return
        log.debug("asked to %s", operation)
        answer = failure = None
        try:
            answer = getattr(kernel, operation)(*arguments)
        except BaseException as error:
            failure = _portable(error)
        sys.stdout.flush()
        line.send((answer, failure))


def _portable(error: BaseException) -> Exception:
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return Finish()
    return CellError(stacks.describe_failure(error, False, False).report)


def main() -> None:
    die_with_parent()
    log_to_stderr("plain cells")
    # Rank 0 decides what these mean.
    for number in (signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    line, sys.argv = Connection(int(sys.argv[1])), sys.argv[2:]
    sys.path[:0] = [os.path.dirname(sys.argv[0]), ""]
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    vars(builtins)["display"] = display
    _serve(line, _Kernel(sys.argv[0]))


if __name__ == "__main__":
    # Under its own name, since `__main__` is about to be the user's.
    from hvdnb.batch.standalone import plain_cells

    plain_cells.main()
