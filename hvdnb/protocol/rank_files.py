"""A rank's files on its host, by which it is seen from outside, also when it is stuck or dead."""

import json
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hvdnb.protocol import codec
from hvdnb.protocol.endings import Ending
from hvdnb.system.files import read_end, write_privately
from hvdnb.system.processes import ProcessId


class RankFiles:
    """One rank's log, crash report, process id and marks, in its host's folder."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.log, self.stderr, self.crash, self.stack, self._pid, self._busy, self._ending = (
            folder / f"rank-{rank}.{kind}"
            for kind in ("log", "stderr", "crash", "stack", "pid", "busy", "ending")
        )
        self._gave_up = folder / f"rank-{rank}.ended"
        self._starting_mpi = folder / f"rank-{rank}.starting-mpi"

    def give_up(self, ending: Ending) -> None:
        """Tells the host's agent, also when MPI's launcher no longer passes output on."""
        with suppress(OSError):
            if not self._gave_up.exists():
                write_privately(self._gave_up, codec.encode(ending))

    def why_given_up(self) -> Ending | None:
        with suppress(OSError):
            return codec.decode(self._gave_up.read_text(), Ending)
        return None

    def announce(self) -> None:
        write_privately(self._pid, json.dumps(ProcessId.of(os.getpid())))

    def process(self) -> ProcessId:
        """Raises OSError unless the rank runs."""
        process = ProcessId(*json.loads(self._pid.read_text()))
        if not process.is_alive():
            raise ProcessLookupError
        return process

    @contextmanager
    def starting_mpi(self) -> Iterator[None]:
        """Leaves a mark if MPI ends the process, which it may do without a word."""
        self._starting_mpi.touch()
        try:
            yield
        finally:
            self._starting_mpi.unlink(missing_ok=True)

    def is_starting_mpi(self) -> bool:
        return self._starting_mpi.exists()

    def mark_busy(self, is_busy: bool) -> None:
        with suppress(OSError):
            self._busy.touch() if is_busy else self._busy.unlink()

    def is_busy(self) -> bool:
        return self._busy.exists()

    def mark_ending(self) -> None:
        with suppress(OSError):
            self._ending.touch()

    def is_ending(self) -> bool:
        return self._ending.exists()

    def is_running(self) -> bool:
        with suppress(OSError):
            return bool(self.process())
        return False

    def may_be_saving(self) -> bool:
        """Whether a scheduler has told the rank to end, and it is still in its job."""
        return self.is_ending() and self.is_busy() and self.is_running()

    def log_tail(self, size: int) -> tuple[str, bool]:
        """The log's last `size` bytes, and whether there is more."""
        return read_end(self.log, size)

    def stack_by_signal(self) -> str:
        os.truncate(self.stack, 0)
        self.process().signal(signal.SIGUSR2)
        time.sleep(0.2)
        frames = []
        for line in self.stack.read_text(errors="replace").splitlines()[1:]:
            if line.endswith((" in run_code", " in call_user_code")):
                break
            frames.append(line)
        return "\n".join([*reversed(frames), "  (in native code that holds the GIL)"])
