"""Remedies for plain cells that were meant for the workers."""

import sys
from collections.abc import Callable
from contextlib import suppress

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

from hvdnb.errors import CellError, HvdnbError


class _Hints:
    def __init__(self, worker_names: Callable[[str], list[str]]) -> None:
        self._worker_names = worker_names

    def __call__(self, result: ExecutionResult | None) -> None:
        if result and result.error_in_exec and (hint := self._hint(result.error_in_exec)):
            print(f"hvdnb: {hint}", file=sys.stderr)

    def _hint(self, error: BaseException) -> str | None:
        if isinstance(error, UsageError) and "function `%%hvd` not found" in str(error):
            return "%%hvd has to be the cell's very first line, above any comment."
        name = error.name if isinstance(error, NameError) else None
        if name == "hvdnb":
            return (
                "for hvdnb.current(), hvdnb.runs() or hvdnb.Cluster, run `import hvdnb` first. "
                "For hvdnb.fit and the other functions of the workers, make %%hvd the first line."
            )
        if name and self._is_on_workers(name):
            fetch = f" To use its value here, run `%hvd pull {name}`."
            return (
                f"{name} is defined on the workers, not in the notebook. To run this cell there, "
                "make %%hvd its first line." + ("" if name == "hvd" else fetch)
            )
        return None

    def _is_on_workers(self, name: str) -> bool:
        with suppress(HvdnbError):
            return name in self._worker_names(name)
        return False


def _debug_on_workers(lines: list[str]) -> list[str]:
    """After a worker's error, IPython's `%debug` would show only hvdnb's own frames."""
    is_workers = isinstance(getattr(sys, "last_value", None), CellError)
    return ["%hvd debug\n"] if is_workers and "".join(lines).strip() == "%debug" else lines


def install(shell: InteractiveShell, worker_names: Callable[[str], list[str]]) -> None:
    """`worker_names` gives the workers' names that start with a text."""
    if not any(isinstance(known, _Hints) for known in shell.events.callbacks["post_run_cell"]):
        shell.events.register("post_run_cell", _Hints(worker_names))
        shell.input_transformers_cleanup.insert(0, _debug_on_workers)
