"""`hvdnb.shard`: a rank's own part of the data, for `model.fit` and custom loops."""

import weakref
from typing import Any

import numpy as np

from hvdnb.config.values import part_of
from hvdnb.worker import rows
from hvdnb.worker.context import worker

# What `shard` has cut each living part from, by the part's id.
_origins: dict[int, np.ndarray] = {}


def origin_of(part: Any) -> np.ndarray | None:
    return _origins.get(id(part))


def shard(data: Any, *more: Any, even: bool = False) -> Any:
    """This rank's part of arrays (also in tuples and dicts), of a list, or of a tf.data.Dataset.

    Every row goes to exactly one rank, so parts may differ in length by one. `model.fit` needs
    equal parts: with `even=True`, the shorter ones repeat a row.
    """
    backend = worker().backend
    if more:
        data = (data, *more)
    if isinstance(data, list | range) and not any(hasattr(item, "shape") for item in data):
        own = own_rows(len(data), even)
        return list(data[own]) if isinstance(own, slice) else [data[row] for row in own]
    if (part := backend.shard(data, even)) is not None:
        return part
    data = rows.map_nested(rows.as_array, data)
    arrays: list[Any] = []
    rows.map_nested(arrays.append, data)
    own = own_rows(rows.common_length(arrays), even)
    return rows.map_nested(lambda array: cut(array, own, even), data)


def own_rows(count: int, even: bool) -> slice | np.ndarray:
    part = part_of(count, worker().rank, worker().size)
    longest = -(-count // worker().size)
    if even and part.stop - part.start < longest:
        return np.arange(part.start, part.start + longest) % count
    return part


def cut(array: Any, own: slice | np.ndarray, even: bool) -> Any:
    part = rows.take(array, own)
    # A view keeps its array alive anyway.
    if isinstance(array, np.ndarray) and part.base is not None and not even:
        _origins[id(part)] = array
        weakref.finalize(part, _origins.pop, id(part), None)
    return part
