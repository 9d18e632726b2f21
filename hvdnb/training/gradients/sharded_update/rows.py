"""How a weight is divided among the ranks: by rows, as Horovod's reduce-scatter divides it."""

import math
from collections.abc import Sequence
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

from hvdnb.training.step.tracing import collective, on_the_wire

# A collective for a smaller weight would cost more than updating all of it.
_FEWEST_NUMBERS = 1024


def _as_rows(shape: Sequence[int]) -> list[int]:
    """A convolution's kernel has too few entries along its first axis."""
    return [math.prod(shape[:-1]), shape[-1]] if len(shape) > 2 else list(shape)


def is_divided(shape: Sequence[int]) -> bool:
    return math.prod(shape) >= _FEWEST_NUMBERS and _as_rows(shape)[0] >= hvd.size()


def _own_range(rows: int) -> tuple[int, int]:
    each, extra = divmod(rows, hvd.size())
    start = hvd.rank() * each + min(hvd.rank(), extra)
    return start, start + each + (hvd.rank() < extra)


def own_part(whole: Any, shape: Sequence[int]) -> Any:
    rows, *rest = _as_rows(shape)
    start, end = _own_range(rows)
    if not isinstance(whole, tf.IndexedSlices):
        return tf.reshape(whole, [rows, *rest])[start:end]
    per_index = rows // shape[0]
    offsets = tf.range(per_index, dtype=whole.indices.dtype)
    indices = tf.reshape(whole.indices[:, None] * per_index + offsets, [-1])
    is_own = (indices >= start) & (indices < end)
    values = tf.reshape(whole.values, [-1, *rest])[is_own]
    return tf.IndexedSlices(values, indices[is_own] - start, tf.constant([end - start, *rest]))


def joined(part: Any, shape: Sequence[int]) -> Any:
    """The whole, from every rank's part."""
    return tf.reshape(tf.cast(collective(hvd.allgather, on_the_wire(part)), part.dtype), shape)


def own_part_of_sum(whole: Any, shape: Sequence[int]) -> Any:
    rows, *rest = _as_rows(shape)
    start, end = _own_range(rows)
    sent = on_the_wire(tf.reshape(whole, [rows, *rest]))
    part = collective(hvd.reducescatter, sent, op=hvd.Sum)
    return tf.ensure_shape(tf.cast(part, whole.dtype), [end - start, *rest])
