"""Keeps a trial from changing what the next one sees, and says so where that is not possible."""

import functools
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from hvdnb.worker.context import Worker, note
from hvdnb.worker.pushed_code import PushedCode
from hvdnb.worker.rescue.digests import Survey, is_cached_in_a_cell
from hvdnb.worker.sweep.cell_names import CellNames

_MOST_NAMES = 5


@contextmanager
def own_random_numbers(worker: Worker, trial: int) -> Iterator[None]:
    """Seeded by the trial's number and the workers' generator, whichever ranks take the trial."""
    python, numpy = random.getstate(), np.random.get_state()
    seed = (random.getrandbits(32) + trial) % 2**32
    random.seed(seed)
    np.random.seed(seed)
    try:
        with worker.backend.for_trial(seed):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def fresh_functions(
    worker: Worker, variables: Mapping[str, Any], cell: CellNames
) -> dict[str, Any]:
    """Copies of the functions whose traces or cached results would be an earlier trial's."""
    fresh = {}
    for name, value in variables.items():
        if is_cached_in_a_cell(value):
            if cell.set_by_trial & Survey(value, worker.backend.objects).names:
                fresh[name] = functools.lru_cache(**value.cache_parameters())(value.__wrapped__)
        elif (copy := worker.backend.untraced(value)) is not None:
            fresh[name] = copy
    return fresh


def warn_of_pushed_globals(worker: Worker, pushed: PushedCode, cell: CellNames) -> None:
    for function, name in pushed.brought_along(cell.set_by_trial) if worker.rank == 0 else ():
        note(
            f"{function} brought its own {name} from the notebook, and does not see a trial's "
            f"{name}. Pass {name} as an argument, or define {function} in a %%hvd cell."
        )


def warn_of_unequal_variables(worker: Worker, cell: CellNames | None) -> None:
    """Such as scattered data, of which a trial would see only its ranks' parts."""
    names = worker.census.unequal_in_use() if worker.census else set()
    if cell:
        names &= cell.inherited
    if names and worker.rank == 0:
        note(
            f"the ranks hold different values of {_listed(names)}, and each trial sees only those "
            "of its own ranks. Send data for a sweep with -i or %hvd push."
        )


def warn_of_changed_variables(worker: Worker) -> None:
    if worker.census and (names := worker.census.newly_changed_alone()):
        note(
            f"this trial has changed the workers' {_listed(names)} in place, so later trials on "
            "its ranks start from that. Build or copy it inside the trial."
        )


def _listed(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:_MOST_NAMES]) + (" and more" if names[_MOST_NAMES:] else "")
