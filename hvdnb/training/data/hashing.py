"""64-bit hashes of rows, by which the ranks compare their data without sending it."""

import functools
import os
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash

from hvdnb.errors import UsageError
from hvdnb.training.data import arrays, sparse
from hvdnb.training.data.arrays import Batch
from hvdnb.worker.rows import is_hdf5, is_scipy

# Small enough to stay in the cache through the passes of `_scramble`.
_BLOCK_BYTES = 256 * 1024
_READ_BYTES = 16 * 1024**2
_FEW_VALUES = 2**20
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


def digest(*values: Any) -> int:
    """Of plain Python values."""
    return xxhash.xxh3_64_intdigest(repr(values).encode())


def _scramble(words: np.ndarray) -> np.ndarray:
    """Zero stays zero, so that padding at a row's end leaves its hash alone."""
    words = words ^ (words >> _HALF)
    words *= _ODD
    words ^= words >> _HALF
    return words


@functools.lru_cache(maxsize=16)
def _keys(count: int) -> np.ndarray:
    return _scramble(_scramble(np.arange(1, count + 1, dtype=np.uint64))) | np.uint64(1)


def _hash_object(value: Any) -> int:
    if isinstance(value, str):
        value = value.encode(errors="replace")
    content = value if isinstance(value, bytes) else pickle.dumps(value)
    return xxhash.xxh3_64_intdigest(content) if content else 0


def _hash_dense(values: np.ndarray) -> np.ndarray:
    if values.size == 0:
        return np.zeros(len(values), np.uint64)
    if values.dtype == object:
        hashes = np.fromiter(map(_hash_object, values.flat), np.uint64, values.size)
        values = hashes.reshape(len(values), -1)
    content = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
    if spare := -content.shape[1] % 8:
        content = np.pad(content, [(0, 0), (0, spare)])
    words, step = content.view(np.uint64), 1 + _BLOCK_BYTES // content.shape[1]
    keys = _keys(words.shape[1])
    blocks = (words[start : start + step] for start in range(0, len(words), step))
    return np.concatenate([_scramble(block) @ keys for block in blocks])


def _hash_sparse(tensor: tf.SparseTensor) -> np.ndarray:
    indices = np.asarray(tensor.indices)
    entries = _scramble(_hash_dense(indices[:, 1:] + 1)) + _hash_dense(np.asarray(tensor.values))
    hashes = np.zeros(int(tensor.dense_shape[0]), np.uint64)
    np.add.at(hashes, indices[:, 0], _scramble(entries))
    return hashes


def _pieces(array: Any) -> Iterator[np.ndarray]:
    """A large array may be on disk, so it is never held whole."""
    step = 1 + _READ_BYTES // max(1, np.asarray(array[:1]).nbytes)
    for start in range(0, max(1, len(array)), step):
        yield np.asarray(array[start : start + step])
        arrays.release_pages(array)


def hash_rows(array: Any) -> np.ndarray:
    if is_scipy(array):
        array = sparse.from_scipy(array)
    if isinstance(array, tf.RaggedTensor):
        array = array.to_sparse()
    if isinstance(array, tf.SparseTensor):
        return _hash_sparse(array)
    if tf.is_tensor(array):
        array = np.asarray(array)
    return np.concatenate([_hash_dense(piece) for piece in _pieces(array)])


def array_digest(array: Any) -> int:
    """Of the whole array, in order. Several times quicker than `hash_rows`."""
    if isinstance(array, tf.Tensor | np.generic) or getattr(array, "shape", None) == ():
        array = np.atleast_1d(np.asarray(array))
    total = xxhash.xxh3_64(repr((tuple(array.shape), array.dtype)).encode())
    if isinstance(array, np.ndarray) and array.dtype != object:
        for piece in _pieces(array):
            total.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
    else:
        total.update(hash_rows(array).data)
    return total.intdigest()


def identity(array: Any) -> int:
    """Equal only for equal arrays. One that lies in a file is named by that file, and not read."""
    try:
        if isinstance(array, np.memmap) and array.mode == "r" and array.filename:
            start = np.frombuffer(array._mmap, np.uint8).ctypes.data  # type: ignore[attr-defined]
            view = (array.offset, array.ctypes.data - start, array.shape, array.strides)
            return digest(_file_identity(array.filename), view, array.dtype)
        if is_hdf5(array) and array.file.mode == "r":
            return digest(_file_identity(array.file.filename), array.name)
    except OSError:  # The file was deleted, and lives on only in the array.
        pass
    return array_digest(array)


def _file_identity(path: Any) -> tuple[Any, ...]:
    status = os.stat(path)
    return os.path.abspath(path), status.st_ino, status.st_size, status.st_mtime_ns


def unordered_digest(hashes: np.ndarray) -> int:
    return int(_scramble(hashes + _ODD).sum())


def content_digest(batch: Batch) -> int:
    """Equal for the same rows in any order. Cheap: of large data it reads a little of each row."""
    in_memory, samples = [], []
    for leaf in arrays.leaves_of(batch):
        is_in_file = arrays.is_in_file(leaf)
        leaf = np.asarray(leaf) if isinstance(leaf, tf.Tensor) else leaf
        if not (is_in_file or isinstance(leaf, np.ndarray)) or leaf.size <= _FEW_VALUES:
            in_memory.append(leaf)
        elif is_in_file:
            samples.append(array_digest(np.asarray(leaf[_spread(len(leaf))])))
        else:
            columns = np.unravel_index(_spread(leaf[:1].size), (1, *leaf.shape[1:]))[1:]
            index: tuple[Any, ...] = (slice(None), *columns)
            in_memory.append(leaf[index])
    rows = RowHashes.of(tuple(in_memory)).rows if in_memory else np.zeros(0, np.uint64)
    return digest(unordered_digest(rows), samples)


def _spread(length: int) -> np.ndarray:
    """Up to 16 places, not evenly apart, which in an image might all lie on its border."""
    places = np.arange(length) if length <= 16 else np.arange(16) * 0.618034 % 1 * length
    return np.unique(places.astype(int))


class RowHashes:
    """The hashes of the rows that one rank has read."""

    def __init__(self) -> None:
        self.batch_sizes: list[int] = []
        # Whether these are all of the rank's rows.
        self.is_complete = True
        self._tables: list[np.ndarray] = []
        self._has_features: list[bool] = []

    @classmethod
    def of(cls, batch: Batch) -> "RowHashes":
        rows = cls()
        rows.add(batch)
        return rows

    def add(self, batch: Batch) -> None:
        if not all(len(leaf.shape) for leaf in arrays.leaves_of(batch)[:1]):
            raise UsageError("The dataset gives single rows. End it with .batch(N).")
        count = arrays.batch_rows(batch)
        self.batch_sizes.append(count)
        if not self._has_features:
            self._has_features = list(map(_has_features, arrays.leaves_of(batch)))
        columns = [_hash_column(leaf, count) for leaf in arrays.leaves_of(batch)]
        self._tables.append(np.stack(columns, axis=1))

    def extend(self, rest: "RowHashes") -> None:
        self.batch_sizes += rest.batch_sizes
        self._tables += rest._tables
        self.is_complete = rest.is_complete

    @functools.cached_property
    def _table(self) -> np.ndarray:
        """A row for each row of the data, and a column for each of its arrays."""
        tables, self._tables = self._tables, []
        return np.concatenate(tables) if tables else np.zeros((0, 1), np.uint64)

    @functools.cached_property
    def rows(self) -> np.ndarray:
        return _scramble(_scramble(self._table) @ _keys(self._table.shape[1]))

    def column_digests(self) -> set[tuple[int, int]]:
        """Of each array that has more than one value, whatever their order."""
        return {
            (number, unordered_digest(column))
            for number, column in enumerate(self._table.T)
            if len(column) and (column != column[0]).any()
        }

    def telling_digests(self) -> set[tuple[int, int]]:
        """Of the arrays that tell rows apart. Labels, or ids that count from 0, do not."""
        return {
            (number, value)
            for number, value in self.column_digests()
            if self._has_features[number]
            and len(np.unique(self._table[:, number])) >= max(8, 0.9 * len(self._table))
        }


def _has_features(array: Any) -> bool:
    return any(size != 1 for size in array.shape[1:])


def _hash_column(array: Any, count: int) -> np.ndarray:
    if len(array.shape) and arrays.batch_rows(array) == count:
        return hash_rows(array)
    # A batch may bring values that are not one for each row, such as a graph's edges.
    return np.full(count, array_digest(array), np.uint64)
