"""Says which rows were in a step whose loss was not finite, and which of them hold such numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hvdnb.config.values import format_indices
from hvdnb.training.data.arrays import Batch
from hvdnb.training.data.feeds import Feed, Position

_MOST_ROWS = 32
_PARTS = ("x", "y", "sample_weight")


class Taken(NamedTuple):
    """A batch of this rank, and where the pass stood before it."""

    batch: Batch | None
    number: int
    rows: int
    steps: int


def explain(feed: Feed, seed: int | None, last_steps: Sequence[Taken]) -> str:
    """A NaN input can pass through ReLU as 0, so it may show only in the next step's loss."""
    whose = "" if feed.whole else " of its part"
    for age, taken in enumerate(reversed(last_steps)):
        rows = _rows_of(feed, seed, taken)
        for part, values in zip(_PARTS, taken.batch or (), strict=False):
            if places := _not_finite(values):
                named = "its batch" if rows is None else _name(rows[places]) + whose
                when = ", from the step before" if age else ""
                return f"{part} has NaN or infinite values in {named}{when}."
    rows = _rows_of(feed, seed, last_steps[-1])
    return "" if rows is None else f"Its batch was {_name(rows)}{whose}, whose values are finite."


def _rows_of(feed: Feed, seed: int | None, taken: Taken) -> np.ndarray | None:
    return feed.rows_at(Position(taken.number, rows=taken.rows, steps=taken.steps), seed)


def _not_finite(values: object) -> list[int]:
    places: set[int] = set()
    for leaf in tf.nest.flatten(values):
        array = np.asarray(leaf) if isinstance(leaf, np.ndarray | tf.Tensor) else np.empty(0)
        if array.dtype.kind == "f" and array.ndim and array.size:
            is_finite = np.isfinite(array).reshape(len(array), -1).all(axis=1)
            places.update(np.flatnonzero(~is_finite).tolist())
    return sorted(places)


def _name(rows: np.ndarray) -> str:
    listed = sorted(rows.tolist())
    more = f" and {len(listed) - _MOST_ROWS} more" if listed[_MOST_ROWS:] else ""
    return f"row{'s' if listed[1:] else ''} {format_indices(listed[:_MOST_ROWS])}{more}"
