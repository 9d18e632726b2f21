"""Runs a notebook's cells in an IPython shell of this process, with the magics."""

import argparse
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from hvdnb.batch.attempts import Attempts
from hvdnb.batch.cells import NotebookCell
from hvdnb.batch.resources import size_notes
from hvdnb.client.cluster import Cluster
from hvdnb.config.arguments import start_options
from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import CellError, ClusterError, HvdnbError, UsageError
from hvdnb.jupyter import auto, environment, magics


class _Shell(InteractiveShell):
    shown_error: BaseException | None = None

    def enable_gui(self, gui: Any = None) -> None:
        """`%matplotlib inline` asks for this."""

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **options: Any) -> None:
        # Magics such as %run show an error and swallow it.
        self.shown_error = error = self._get_exc_info(exc_tuple)[1]
        if not isinstance(error, HvdnbError | KeyboardInterrupt | SystemExit):
            super().showtraceback(exc_tuple, *args, **options)


class _Magics(magics.HvdMagics):
    options: Mapping[str, Any]
    attempts: Attempts

    def _start(self, arguments: argparse.Namespace) -> None:
        line = start_options(arguments)
        if not line and magics.is_running():
            return
        for note in size_notes(line, self.options):
            print(f"hvdnb: {note}", file=sys.stderr)
        # The notebook's own workers may be running under its name.
        spec = ClusterSpec.from_options(line | {"name": None}, self.options)
        super()._start(argparse.Namespace(**vars(replace(spec, keep=False))))
        if self.options.get("dry_run"):
            raise SystemExit

    def _adopt(self, cluster: Cluster) -> Cluster:
        return super()._adopt(self.attempts.new_cluster(cluster._spec))

    def _attach(self, arguments: argparse.Namespace) -> None:
        raise UsageError("A job has workers of its own. Replace `%hvd attach` with `%hvd start`.")


def run_in_shell(
    cells: Sequence[NotebookCell],
    options: Mapping[str, Any],
    max_restarts: int,
    is_script: bool = False,
) -> int:
    """`options` replace those of the start line. Returns the exit status."""
    cells = [cell for cell in cells if cell.is_code]
    starts = [cell for cell in cells if re.search(r"^\s*%hvd\s+start\b", cell.source, re.MULTILINE)]
    if options and not starts:
        raise UsageError("The notebook has no `%hvd start` line that could take these options.")
    if options.get("dry_run"):
        text = starts[0].source.replace("\\\n", " ")
        cells = [replace(starts[0], source=re.findall(r"%hvd\s+start\b.*", text)[0])]
    os.environ["MPLBACKEND"] = "agg"
    config = Config({"HistoryManager": {"enabled": False}})
    shell = _Shell.instance(config=config, colors="nocolor")
    shell.displayhook.write_output_prompt = lambda: None
    if is_script:
        shell.var_expand = lambda text, *_, **__: text  # type: ignore[method-assign]
    environment.install(shell, magics.is_running)
    attempts = Attempts(max_restarts)

    def attempt() -> None:
        shell.reset()
        transformers = shell.input_transformers_cleanup
        transformers[:] = [each for each in transformers if each is not auto.to_workers]
        ours = _Magics(shell)
        ours.options, ours.attempts = options, attempts
        shell.extension_manager.loaded.add("hvdnb")  # type: ignore[union-attr]
        for cell in cells:
            attempts.check_not_terminated()
            shell.register_magics(ours)  # Anew, in case of %reload_ext.
            if not _run_cell(shell, cell):
                break
        if magics.is_running():
            magics.current().wait()  # For a background cell.

    return attempts.run(attempt)


def _run_cell(shell: _Shell, cell: NotebookCell) -> bool:
    """Whether to go on."""
    shell.execution_count, shell.shown_error = cell.number, None
    source = re.sub(r"(?m)^%(re)?load_ext +hvdnb *$", "", cell.source)
    result = shell.run_cell(source, store_history=True)
    error = result.error_before_exec or result.error_in_exec or shell.shown_error
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return False
    if isinstance(error, KeyboardInterrupt | ClusterError):
        raise error
    if error is None:
        return True
    reason = error.cause if isinstance(error, HvdnbError) else f"{type(error).__name__}: {error}"
    if not cell.may_fail:
        raise CellError(f"cell {cell.number}: {reason}")
    print(reason)
    return True
