"""Arrays as rows, for any framework: NumPy's, memory maps, HDF5 datasets and SciPy matrices."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hvdnb.errors import UsageError


def is_scipy(array: Any) -> bool:
    return hasattr(array, "tocsr")


def is_hdf5(array: Any) -> bool:
    return type(array).__module__.startswith("h5py")


def as_array(data: Any) -> Any:
    """Memory maps, HDF5 datasets and sparse matrices stay unread."""
    if isinstance(data, np.ndarray) or is_hdf5(data):
        return data
    return data.tocsr() if is_scipy(data) else np.asarray(data)


def map_nested(function: Callable[[Any], Any], data: Any) -> Any:
    """Calls `function` on each array in tuples and dicts. A list of numbers is one array."""
    if isinstance(data, dict):
        return {key: map_nested(function, value) for key, value in data.items()}
    if isinstance(data, list | tuple) and all(map(_is_structure_or_array, data)):
        return tuple(map_nested(function, item) for item in data)
    return None if data is None else function(data)


def _is_structure_or_array(item: Any) -> bool:
    return item is None or isinstance(item, dict | tuple) or len(getattr(item, "shape", ())) > 0


def common_length(
    arrays: Sequence[Any], length: Callable[[Any], int] = lambda array: array.shape[0]
) -> int:
    if not arrays or any(len(array.shape) == 0 for array in arrays):
        raise UsageError(
            "The data is not of a known kind. Pass arrays (also in tuples and dicts), a "
            "tf.data.Dataset, a keras.utils.PyDataset or TFRecord files."
        )
    lengths = [length(array) for array in arrays]
    if len(set(lengths)) > 1:
        raise UsageError(f"The arrays have {lengths} rows. They must all have the same number.")
    return lengths[0]


def take(array: Any, rows: slice | np.ndarray) -> Any:
    if isinstance(rows, slice) or not is_hdf5(array):
        return array[rows]
    order = np.argsort(rows)  # HDF5 reads rows in rising order only.
    return array[rows[order]][np.argsort(order)]
