"""`hvdnb.shard` for TensorFlow's own kinds of data."""

from typing import Any

import tensorflow as tf

from hvdnb.errors import UsageError
from hvdnb.training.data import arrays, pipelines
from hvdnb.worker import exchange
from hvdnb.worker.context import worker
from hvdnb.worker.rows import map_nested
from hvdnb.worker.sharding import cut, own_rows

OVERLAPPING_PARTS = (
    "Each rank shuffles this dataset in its own way, so the parts overlap and miss rows. "
    "Shard before you shuffle (also list_files(shuffle=False)), or give one seed."
)


def shard_tensorflow_data(data: Any, even: bool) -> Any:
    """None unless it is a dataset, or has sparse or ragged tensors."""
    if isinstance(data, tf.data.Dataset):
        return _shard_dataset(data, worker().rank, worker().size, even)
    given: list[Any] = []
    map_nested(given.append, data)
    if not any(isinstance(array, tf.SparseTensor | tf.RaggedTensor) for array in given):
        return None
    data = arrays.as_arrays(data)
    own = own_rows(arrays.count_rows(data), even)

    def part(array: Any) -> Any:
        return arrays.take_rows(array, own) if tf.is_tensor(array) else cut(array, own, even)

    return arrays.map_arrays(part, data)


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
