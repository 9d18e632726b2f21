"""Groups gradients so that the first can be sent while the backward pass computes the others."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hvdnb.training.model_state.attributes import VARIABLE_TYPES

_BUCKET_BYTES = 1024**2


def of(indices: list[int], gradients: Sequence[Any], variables: Sequence[Any]) -> list[list[int]]:
    """From the last weight to the first, which is how the backward pass yields their gradients."""
    groups, number, filled = defaultdict(list), 0, 0
    for index in reversed(indices):
        dtype = gradients[index].dtype
        groups[number, dtype].append(index)
        # A source that is no variable may have another size in each rank's trace.
        if isinstance(variables[index], VARIABLE_TYPES):
            filled += math.prod(variables[index].shape) * dtype.size
        if filled >= _BUCKET_BYTES:
            number, filled = number + 1, 0
    return list(groups.values())


def compute_in_order(buckets: Sequence[Sequence[Any]]) -> None:
    """Makes a traced backward pass finish each bucket's gradients before it goes on.

    Left alone, TensorFlow on a CPU runs through all layers first, and then computes the gradients
    of their weights. Nothing could be sent until the end.
    """
    if tf.executing_eagerly():
        return
    graph = tf.compat.v1.get_default_graph()
    places = {operation: place for place, operation in enumerate(graph.get_operations())}
    needed: set[Any] = set()
    previous: list[Any] = []
    last_stateful = -1
    for bucket in buckets:
        ends = [tensor.op for tensor in bucket if getattr(tensor, "graph", None) is graph]
        further = _ancestors(ends, needed)
        # TensorFlow will order the stateful operations as written, which must not close a cycle.
        free = {each for each in further if places[each] > last_stateful and each.inputs}
        for operation in sorted(free, key=places.__getitem__):
            if not any(tensor.op in free for tensor in operation.inputs):
                operation._add_control_inputs(previous)
        needed |= further
        last_stateful = max([last_stateful, *(places[op] for op in further if op._is_stateful)])
        previous = ends


def _ancestors(operations: list[Any], known: set[Any]) -> set[Any]:
    found, waiting = set(), list(operations)
    while waiting:
        operation = waiting.pop()
        if operation not in found and operation not in known:
            found.add(operation)
            waiting += [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]
    return found
