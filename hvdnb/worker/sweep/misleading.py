"""Warns where a sweep's table would show differences that mean nothing."""

from collections.abc import Mapping
from typing import Any

from hvdnb.worker.context import Worker, note
from hvdnb.worker.rescue.digests import Survey
from hvdnb.worker.sweep.cell_names import CellNames

_SURVEY_SECONDS = 0.5
# Code that uses these may read any variable.
_DYNAMIC = {"globals", "locals", "vars", "eval", "exec", "get_ipython"}


def warn_of_unused_values(worker: Worker, variables: Mapping[str, Any], cell: CellNames) -> None:
    for name, line in cell.overwritten.items():
        note(
            f"line {line} sets {name}, which replaces the swept value in every trial. "
            f"Delete that line, so that --sweep sets {name}."
        )
    if unread := cell.unread - cell.overwritten.keys():
        used = _reachable_names(worker, variables, cell.inherited)
        for name in () if used & _DYNAMIC else sorted(unread - used):
            note(
                f"the cell does not use the variable {name}, so its values change only the trials' "
                "random numbers. Check its spelling."
            )


def warn_of_last_batches(worker: Worker) -> None:
    """After a trial. A Keras fit reports an epoch's mean, but a loop what it has logged last."""
    if any(loop.ends_on_a_batch for loop in worker.loops.values()):
        note(
            "the table has the values that were logged for each trial's last batch, which are "
            "noisy. To compare trials, call loop.log after the loop, with the epoch's mean or a "
            "validation score."
        )


def _reachable_names(worker: Worker, variables: Mapping[str, Any], names: set[str]) -> set[str]:
    """With those that the code of these variables uses, and so on."""
    found, waiting = set(names), list(names)
    while waiting:
        if (name := waiting.pop()) in variables:
            new = Survey(variables[name], worker.backend.objects, _SURVEY_SECONDS).names - found
            found |= new
            waiting += new
    return found
