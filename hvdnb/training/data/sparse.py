"""Sparse inputs as rows. They reach the model as tf.SparseTensor, as in Keras."""

from typing import Any

import numpy as np
import tensorflow as tf


def from_scipy(matrix: Any) -> tf.SparseTensor:
    entries = matrix.tocsr().sorted_indices().tocoo()
    indices = np.stack([entries.row, entries.col], axis=1).astype(np.int64)
    return tf.SparseTensor(indices, entries.data, entries.shape)


def take_rows(tensor: tf.SparseTensor, rows: slice | np.ndarray) -> tf.SparseTensor:
    """The tensor's entries must be in row order."""
    indices, shape = np.asarray(tensor.indices), np.asarray(tensor.dense_shape)
    wanted = np.arange(*rows.indices(shape[0])) if isinstance(rows, slice) else rows
    starts = np.searchsorted(indices[:, 0], wanted)
    lengths = np.searchsorted(indices[:, 0], wanted, side="right") - starts
    # For each entry that is taken: where it stood.
    entries = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
    taken = indices[entries]
    taken[:, 0] = np.repeat(np.arange(len(wanted)), lengths)
    return tf.SparseTensor(taken, tf.gather(tensor.values, entries), [len(wanted), *shape[1:]])
