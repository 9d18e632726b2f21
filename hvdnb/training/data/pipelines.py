"""What can be told about a tf.data pipeline without running it.

TensorFlow has no public way to look inside one. An attribute that goes missing here makes
pipelines look alike, which the tests would notice.
"""

import re
import zlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from hvdnb.training.data import arrays

_SEEDED = re.compile("Shuffle|Random|DataService")
# A directed interleave has no seed of its own: one of its inputs gives the order.
_RANDOM = re.compile(f"{_SEEDED.pattern}|DirectedInterleave")
# The functions of these decide which elements there are; a map only changes them.
_SELECTING = re.compile("Filter|FlatMap|Interleave|TakeWhile")


def _nodes(dataset: Any) -> Iterator[Any]:
    yield dataset
    for value in vars(dataset).values():
        for child in value if isinstance(value, list | tuple) else [value]:
            if isinstance(child, tf.data.Dataset):
                yield from _nodes(child)


def _selecting_graphs(node: Any) -> list[Any]:
    is_selecting = _SELECTING.search(type(node).__name__)
    return [wrapped.function.graph for wrapped in node._functions()] if is_selecting else []


def _operations(dataset: Any) -> set[str]:
    graphs = (graph for node in _nodes(dataset) for graph in _selecting_graphs(node))
    return {operation.type for graph in graphs for operation in graph.get_operations()}


def is_sharded(dataset: Any) -> bool:
    return any("Shard" in type(node).__name__ for node in _nodes(dataset))


def is_generated(dataset: Any) -> bool:
    """Whether Python code makes the elements."""
    return any(re.search("Generator|PyFunc", operation) for operation in _operations(dataset))


def has_fixed_order(dataset: Any) -> bool:
    """Whether equal pipelines on different ranks surely give the same elements in one order."""
    names = {type(node).__name__ for node in _nodes(dataset)} | _operations(dataset)
    relaxed = dataset.options().deterministic is False or any(
        vars(node).get("_deterministic") in ("false", False) for node in _nodes(dataset)
    )
    return not (relaxed or is_generated(dataset) or any(map(_RANDOM.search, names)))


def shuffle_seeds(dataset: Any) -> list[tuple[int, int]]:
    """TensorFlow draws a new seed in each process for (0, 0)."""
    shuffles = [node for node in _nodes(dataset) if _SEEDED.search(type(node).__name__)]
    return [(int(getattr(node, "_seed", 0)), int(getattr(node, "_seed2", 0))) for node in shuffles]


def seeds_before_sharding(dataset: Any) -> list[tuple[int, int]]:
    shards = [node for node in _nodes(dataset) if "_num_shards" in vars(node)]
    splits = [node for node in shards if tf.get_static_value(node._num_shards) != 1]
    return [seed for node in splits for seed in shuffle_seeds(node)]


def fingerprint(dataset: Any) -> int:
    """Differs between ranks that read different sources, or select different parts of them."""
    marks: list[Any] = []
    for node in _nodes(dataset):
        constants = [value for name, value in vars(node).items() if "seed" not in name]
        for graph in [] if is_generated(node) else _selecting_graphs(node):
            constants += graph.external_captures
            constants += [op.outputs[0] for op in graph.get_operations() if op.type == "Const"]
        marks.append(type(node).__name__)
        for value in constants:
            items = value if isinstance(value, list | tuple) else [value]
            marks += [_mark(item) for item in items if isinstance(item, tf.Tensor | int)]
    return zlib.crc32(repr(marks).encode())


def _mark(constant: Any) -> int:
    if isinstance(constant, int):
        return constant
    if constant.dtype in (tf.resource, tf.variant):
        return 0
    value = tf.get_static_value(constant)
    return (
        0
        if value is None
        else arrays.fingerprint(arrays.as_arrays([value] if constant.shape.rank == 0 else value))
    )


def tuned(dataset: Any) -> Any:
    """Options for a pinned worker. Those that the dataset sets itself win."""
    own, options = dataset.options(), tf.data.Options()
    if own.autotune.enabled is None:
        # With autotuning, freeing an iterator blocks for up to as long again as it has run.
        options.autotune.enabled = False
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    if own.threading.private_threadpool_size is None and threads > 2:
        # Otherwise the pipeline gets only the two threads that run operations side by side.
        options.threading.private_threadpool_size = threads
    return dataset.with_options(options)
