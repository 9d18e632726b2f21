"""Makes a distributed fit one run in MLflow, although every rank runs the cell."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hvdnb.worker.context import worker
from hvdnb.worker.libraries import open_mlflow_run

# The ids of this rank's runs that double another rank's.
_duplicates: set[str] = set()


def is_mlflows(callback: Any) -> bool:
    return any(kind.__module__.startswith("mlflow.") for kind in type(callback).__mro__)


def keep_one_run(open_runs: Sequence[str | None]) -> None:
    """Given those of a fit's ranks. All but the first are deleted once they have ended."""
    own = open_mlflow_run()
    if own and own != next(filter(None, open_runs)):
        _duplicates.add(own)
        worker().afterwards["mlflow"] = _delete_duplicates


def _delete_duplicates() -> None:
    mlflow = sys.modules["mlflow"]
    for id in list(_duplicates):
        with suppress(Exception):  # It is no fault of the cell's, and the next fit tries again.
            if mlflow.get_run(id).info.status != "RUNNING":
                mlflow.delete_run(id)  # MLflow can restore it.
                _duplicates.discard(id)
    if _duplicates:
        worker().after_next_job["mlflow"] = _delete_duplicates
