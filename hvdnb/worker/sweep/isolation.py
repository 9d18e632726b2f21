"""Keeps a trial from changing what the next one sees, and says so where that is not possible."""

import ast
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from hvdnb.worker.context import Worker, note

_MOST_NAMES = 5


@contextmanager
def own_random_numbers(worker: Worker, trial: int) -> Iterator[None]:
    """Seeded by the trial's number and the workers' generator, whichever ranks take the trial."""
    python, numpy = random.getstate(), np.random.get_state()
    seed = (random.getrandbits(32) + trial) % 2**32
    random.seed(seed)
    np.random.seed(seed)
    try:
        with worker.backend.seeded(seed):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def warn_of_unequal_variables(worker: Worker, cell: str) -> None:
    """Such as scattered data, of which a trial would see only its ranks' parts."""
    found = [node for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Name)]
    names = worker.census.unequal_in_use() if worker.census else set()
    if cell:  # What it assigns is most likely its own.
        assigned = {node.id for node in found if isinstance(node.ctx, ast.Store)}
        names &= {n.id for n in found if n.id not in assigned or n.id in worker.scattered}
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
