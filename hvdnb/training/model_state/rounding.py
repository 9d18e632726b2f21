"""A GPU adds a sparse gradient's repeated rows in no fixed order, so the ranks' last bits differ.

Summing them beforehand would change what Keras's optimizers compute, which square each slice.
All ranks apply the same gradients, so the differences do not feed back, and can be removed later.
"""

from collections.abc import Sequence
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

from hvdnb.training import process_sets
from hvdnb.training.gradients.reduction import has_had_sparse_gradient
from hvdnb.training.step.tracing import collective, on_the_wire
from hvdnb.worker.context import worker

# Of a weight's largest value. More than this has another cause, which the drift guard reports.
_MOST = 1e-4


def even_out(weights: Sequence[Any], process_set: Any) -> None:
    """Gives all ranks the first one's values, where only rounding can have parted them."""
    if not worker().has_gpus:
        return
    own = [(tuple(weight.shape), has_had_sparse_gradient(weight)) for weight in weights]
    if any(other != own for other in process_sets.gather(own, process_set)):
        return
    for weight in filter(has_had_sparse_gradient, weights):
        value = on_the_wire(tf.convert_to_tensor(weight))
        root = process_set.ranks[0]
        first = collective(hvd.broadcast, value, root_rank=root, process_set=process_set)
        is_close = tf.reduce_max(abs(value - first)) <= _MOST * tf.reduce_max(abs(first))
        if all(process_sets.gather(bool(is_close), process_set)):
            weight.assign(tf.cast(first, weight.dtype))
