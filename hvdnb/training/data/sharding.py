"""A rank's own part of the data, for `model.fit` and custom loops."""

import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from hvdnb.config.values import part_of
from hvdnb.errors import UsageError
from hvdnb.training import exchange
from hvdnb.training.data import arrays, pipelines
from hvdnb.worker.context import worker

OVERLAPPING_PARTS = (
    "Each rank shuffles this dataset in its own way, so the parts overlap and miss rows. "
    "Shard before you shuffle (also list_files(shuffle=False)), or give one seed."
)
# What `shard` has cut each living part from, by the part's id.
_origins: dict[int, np.ndarray] = {}


def origin_of(part: Any) -> np.ndarray | None:
    return _origins.get(id(part))


def shard(data: Any, *more: Any, even: bool = False) -> Any:
    """This rank's part of arrays (also in tuples and dicts), of a list, or of a tf.data.Dataset.

    Every row goes to exactly one rank, so parts may differ in length by one. `model.fit` needs
    equal parts: with `even=True`, the shorter ones repeat a row.
    """
    rank, size = worker().rank, worker().size
    if more:
        data = (data, *more)
    if isinstance(data, tf.data.Dataset):
        return _shard_dataset(data, rank, size, even)
    if isinstance(data, list | range) and not any(hasattr(item, "shape") for item in data):
        rows = _rows(len(data), rank, size, even)
        return list(data[rows]) if isinstance(rows, slice) else [data[row] for row in rows]
    data = arrays.as_arrays(data)
    parts = arrays.take_rows(data, _rows(arrays.count_rows(data), rank, size, even))
    for part, whole in zip(arrays.leaves_of(parts), arrays.leaves_of(data), strict=True):
        # A view keeps its array alive anyway.
        if isinstance(whole, np.ndarray) and part.base is not None and not even:
            _origins[id(part)] = whole
            weakref.finalize(part, _origins.pop, id(part), None)
    return parts


def _rows(count: int, rank: int, size: int, even: bool) -> slice | np.ndarray:
    part = part_of(count, rank, size)
    longest = -(-count // size)
    if even and part.stop - part.start < longest:
        return np.arange(part.start, part.start + longest) % count
    return part


def check_one_order(seeds: list[tuple[int, int]]) -> None:
    """A collective. `seeds` are those of the shuffles that come before the sharding."""
    if worker().size > 1 and ((0, 0) in seeds or len(set(map(tuple, exchange.gather(seeds)))) > 1):
        raise UsageError(OVERLAPPING_PARTS)


def _shard_dataset(dataset: Any, rank: int, size: int, even: bool) -> Any:
    if seeds := pipelines.shuffle_seeds(dataset):
        check_one_order(seeds)
    if even:
        count = int(dataset.cardinality())
        if count == tf.data.UNKNOWN_CARDINALITY:
            raise UsageError("even=True needs a dataset of known length. Use hvdnb.fit instead.")
        if count > 0:
            dataset = dataset.repeat().take(-(-count // size) * size)
    return dataset.shard(size, rank)
