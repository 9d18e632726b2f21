"""The few rows on which a model is verified, laid out as the real steps will be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from hvdnb.training.data import arrays
from hvdnb.training.data.arrays import Batch
from hvdnb.worker import exchange
from hvdnb.worker.context import worker

# Of all ranks in one step, so that one process has the memory for them.
_MOST_ROWS = 16
_WANTED_ROWS = 16
MOST_STEPS = 4

# Each rank's batch, or None.
Step = list[Batch | None]


@dataclass(frozen=True)
class Sample:
    """The same on every rank."""

    steps: list[Step]

    def joined(self) -> list[Batch]:
        """The global batches."""
        return [arrays.join_rows(list(filter(None, step))) for step in self.steps]

    def one_by_one(self) -> list[Batch]:
        return [batch for step in self.steps for batch in step if batch]

    def can_be_joined(self) -> bool:
        try:
            self.joined()
        except (tf.errors.InvalidArgumentError, ValueError, TypeError):
            return False
        return True


def rows_of(step: Step) -> list[int]:
    return list(map(arrays.batch_rows, step))


def has_only_rows(batch: Batch) -> bool:
    leaves = arrays.leaves_of(batch)
    return all(len(leaf.shape) for leaf in leaves) and len(set(map(arrays.batch_rows, leaves))) == 1


def _first_rows(batch: Batch | None, rows: int) -> Batch | None:
    return arrays.take_rows(batch, slice(rows)) if batch and rows else None


def _scaled(rows: Sequence[int], most: int) -> list[int]:
    """Fewer rows, in about the same proportions. Unequal numbers stay unequal."""
    largest = max(rows)
    if largest <= most:
        return list(rows)
    return [most if n == largest else min(most - 1, math.ceil(n * most / largest)) for n in rows]


def gather(own: list[Batch], last_step: list[int] | None, is_cut: bool) -> Sample:
    """A collective. `own` are this rank's first batches, and `last_step` the rows of the real last
    step, which is often the only one in which the ranks have different numbers."""
    size, rank = worker().size, worker().rank
    padded = [*own, *[None] * MOST_STEPS][:MOST_STEPS]
    real = [list(rows) for rows in zip(*exchange.gather(rows_of(padded)), strict=True) if any(rows)]
    most = max(2, _MOST_ROWS // size) if is_cut else max(map(max, real))
    wanted = [_scaled(rows, most) for rows in real]
    wanted = wanted[: max(2, -(-_WANTED_ROWS // sum(wanted[0])))]
    cut = [_first_rows(batch, rows[rank]) for batch, rows in zip(padded, wanted, strict=False)]
    steps = [list(step) for step in zip(*exchange.gather(cut), strict=True)]
    if not Sample(steps).can_be_joined():  # Each batch is padded to its own length.
        steps = [_split(batch, size) for batch in Sample(steps).one_by_one()[:2]]
    if is_cut and all(len(set(rows_of(step))) == 1 for step in steps):
        steps += _ragged_step(steps[0], last_step)
    return Sample(steps)


def _split(batch: Batch, size: int) -> Step:
    parts = np.array_split(np.arange(arrays.batch_rows(batch)), size)
    return [arrays.take_rows(batch, rows) if len(rows) else None for rows in parts]


def _ragged_step(step: Step, last_step: list[int] | None) -> list[Step]:
    full = rows_of(step)
    if last_step is None:  # It is not known, and few data sets divide evenly.
        last_step = [*full[:-1], (full[-1] + 1) // 2 if full[-1] > 2 else 0]
    if len(set(last_step)) == 1:
        return []
    return [list(map(_first_rows, step, _scaled(last_step, full[0])))]
