"""Arrays, and tuples and dicts of them, as rows."""

import mmap
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdnb.errors import UsageError
from hvdnb.training.data import sparse
from hvdnb.worker.rows import as_array, common_length, is_hdf5, is_scipy, map_nested, take

# (x,), (x, y) or (x, y, sample_weight)
Batch = tuple[Any, ...]


def as_batch(element: Any) -> Batch:
    return tuple(element) if isinstance(element, tuple | list) else (element,)


def as_arrays(data: Any) -> Any:
    """Keeps the structure. Memory maps, HDF5 datasets and sparse matrices stay unread."""
    return map_nested(_as_array, data)


def _as_array(data: Any) -> Any:
    if isinstance(data, tf.SparseTensor):
        return tf.sparse.reorder(data)
    return data if isinstance(data, tf.RaggedTensor) else as_array(data)


def map_arrays(function: Any, data: Any) -> Any:
    if type(data) is tuple and all(type(item) is np.ndarray for item in data):
        return tuple(map(function, data))  # At every step, and many times quicker.
    return tf.nest.map_structure(lambda array: array if array is None else function(array), data)


def leaves_of(data: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(data) if leaf is not None]


def is_in_file(array: Any) -> bool:
    return isinstance(array, np.memmap) or is_hdf5(array)


def _length(array: Any) -> int:
    if isinstance(array, tf.SparseTensor):
        return int(array.dense_shape[0])
    return int(array.nrows() if isinstance(array, tf.RaggedTensor) else array.shape[0])


def batch_rows(batch: Any) -> int:
    return 0 if batch is None else _length(leaves_of(batch)[0])


def count_rows(data: Any) -> int:
    return common_length(leaves_of(data), _length)


def as_index(rows: range | np.ndarray) -> slice | np.ndarray:
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows


def take_rows(data: Any, rows: slice | np.ndarray) -> Any:
    def take_of(array: Any) -> Any:
        if isinstance(array, np.ndarray):  # At every step.
            return array[rows]
        if isinstance(array, tf.SparseTensor):
            return sparse.take_rows(array, rows)
        if tf.is_tensor(array) and not isinstance(rows, slice):
            return tf.gather(array, rows)
        return take(array, rows)

    return map_arrays(take_of, data)


def densified(data: Any) -> Any:
    return map_arrays(lambda array: array.toarray() if is_scipy(array) else array, data)


def join_rows(batches: list[Any]) -> Any:
    def join(*parts: Any) -> Any:
        if parts[0] is None:
            return None
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(parts))
        return tf.concat(parts, 0)

    return tf.nest.map_structure(join, *map(to_tensors, batches))


def size_in_bytes(data: Any) -> int:
    total = 0
    for part in tf.nest.flatten(data, expand_composites=True):
        if part is not None:
            values = np.asarray(part.data if is_scipy(part) else part)
            total += values.nbytes
            if values.dtype == object:
                total += sum(len(text) for text in values.flat if isinstance(text, str | bytes))
    return total


def step_input(batch: tuple) -> Any:
    """As Keras passes a batch to a step: inputs without labels come bare."""
    is_bare = len(batch) == 1 and not isinstance(batch[0], tuple | list)
    return to_tensors(batch[0] if is_bare else batch)


def to_tensors(batch: Any) -> Any:
    def convert(array: Any) -> Any:
        if isinstance(array, np.ndarray):
            if array.dtype.kind == "f":
                array = array.astype(keras.backend.floatx(), copy=False)
        elif is_scipy(array):
            return tf.cast(sparse.from_scipy(array), keras.backend.floatx())
        return array if tf.is_tensor(array) else tf.convert_to_tensor(array)

    return map_arrays(convert, batch)


def release_pages(data: Any) -> None:
    """Pages of a memory map count against the process until it says that it is done with them."""
    for array in leaves_of(data):
        if isinstance(array, np.memmap) and array.mode != "c" and array._mmap:  # type: ignore[attr-defined]
            array._mmap.madvise(mmap.MADV_DONTNEED)  # type: ignore[attr-defined]


def with_class_weights(batch: tuple, class_weight: dict[int, float]) -> tuple:
    if len(batch) != 2 or tf.nest.is_nested(batch[1]):
        raise UsageError("class_weight needs one array of labels, and no sample_weight beside it.")
    labels = np.asarray(batch[1])
    if labels.ndim > 1:
        labels = labels.argmax(-1) if labels.shape[-1] > 1 else labels[..., 0]
    weights = np.ones(labels.shape, keras.backend.floatx())
    for label, weight in class_weight.items():
        weights[np.round(labels) == int(label)] = weight
    return *batch, weights
