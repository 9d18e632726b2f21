"""The structure of a tf.data pipeline. TensorFlow has no public way to look inside one."""

import re
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

_SEEDED = re.compile("Shuffle|Random|DataService")
# A directed interleave has no seed of its own: one of its inputs gives the order.
_REORDERING = re.compile(f"{_SEEDED.pattern}|DirectedInterleave")
_DRAWING = re.compile("Random|Multinomial|TruncatedNormal")
# The functions of these decide which elements there are; a map only changes them.
_SELECTING = re.compile("Filter|FlatMap|Interleave|TakeWhile")
_ONE_FOR_ONE = re.compile("_?(Prefetch|Options|Cache|Shuffle|Map|ParallelMap)Dataset")
_ONLY_ORDERING = re.compile("_?(Prefetch|Options|Cache|Shuffle)Dataset")
_BATCHING = re.compile("_(Parallel|Padded)?BatchDataset")
# A function's graph holds the arrays that it uses, so reading it can take a while.
_known_operations: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def nodes(dataset: Any) -> list[Any]:
    """Each once, from the end of the pipeline to its sources."""
    found = {id(dataset): dataset}
    for name, value in vars(dataset).items():
        # Public attributes are the user's, such as a million file names.
        for child in tf.nest.flatten(value) if name.startswith("_") else ():
            if isinstance(child, tf.data.Dataset):
                found |= {id(node): node for node in nodes(child)}
    return list(found.values())


def kind(node: Any) -> str:
    return type(node).__name__


def graphs_of(node: Any) -> list[Any]:
    return [wrapped.function.graph for wrapped in node._functions()]


def operations(node: Any) -> set[str]:
    """The kinds of operation in the node's functions, and in those that they call.

    "Unordered" stands for a stage in there that gives its elements as they get ready.
    """
    if node not in _known_operations:
        found: set[str] = set()
        for definition in (graph.as_graph_def() for graph in graphs_of(node)):
            called = (function.node_def for function in definition.library.function)
            for operation in chain(definition.node, *called):
                found.add(operation.op)
                if (
                    "deterministic" in operation.attr
                    and operation.attr["deterministic"].s == b"false"
                ):
                    found.add("Unordered")
        _known_operations[node] = found
    return _known_operations[node]


def _selecting_operations(dataset: Any) -> set[str]:
    selecting = (node for node in nodes(dataset) if _SELECTING.search(kind(node)))
    return {operation for node in selecting for operation in operations(node)}


def shards(dataset: Any) -> list[Any]:
    return [node for node in nodes(dataset) if "_num_shards" in vars(node)]


def is_generated(dataset: Any) -> bool:
    """Whether a Python generator makes the elements, which may then come only once."""
    return any("Generator" in operation for operation in _selecting_operations(dataset))


def draws_at_random(dataset: Any) -> bool:
    """Whether a function in it does, as an augmentation does."""
    return any(_DRAWING.search(op) for node in nodes(dataset) for op in operations(node))


def has_file_cache(dataset: Any) -> bool:
    caches = (node for node in nodes(dataset) if kind(node) == "CacheDataset")
    return any(tf.get_static_value(node._filename) for node in caches)


def has_fixed_order(dataset: Any) -> bool:
    """Whether equal pipelines on different ranks surely give their elements in one order."""
    selecting = _selecting_operations(dataset)
    if any(re.search("Generator|PyFunc|Unordered", operation) for operation in selecting):
        return False
    if dataset.options().deterministic is False or any(map(_may_be_unordered, nodes(dataset))):
        return False
    return not any(map(_REORDERING.search, {*map(kind, nodes(dataset)), *selecting}))


def _may_be_unordered(node: Any) -> bool:
    """A parallel interleave does not keep its `deterministic` argument."""
    is_relaxed = vars(node).get("_deterministic") in ("false", False)
    return is_relaxed or kind(node) == "_ParallelInterleaveDataset"


def reshuffles(dataset: Any) -> bool:
    """Whether a second pass may give other elements, or another order."""
    inside = (op for node in nodes(dataset) for op in operations(node))
    lasting = (n for n in nodes(dataset) if vars(n).get("_reshuffle_each_iteration") is not False)
    return any(map(_REORDERING.search, {*map(kind, lasting), *inside}))


def shuffle_seeds(dataset: Any) -> list[tuple[int, int]]:
    """TensorFlow draws a new seed in each process for (0, 0)."""
    shuffles = [node for node in nodes(dataset) if _SEEDED.search(kind(node))]
    return [(int(getattr(node, "_seed", 0)), int(getattr(node, "_seed2", 0))) for node in shuffles]


def is_shuffled_once_unseeded(dataset: Any) -> bool:
    once = (node for node in nodes(dataset) if vars(node).get("_reshuffle_each_iteration") is False)
    return any(shuffle_seeds(node)[0] == (0, 0) for node in once)


def seeds_before_sharding(dataset: Any) -> list[tuple[int, int]]:
    splits = [node for node in shards(dataset) if tf.get_static_value(node._num_shards) != 1]
    return [seed for node in splits for seed in shuffle_seeds(node)]


def is_sharded_in_one_order(dataset: Any) -> bool:
    """Whether nothing but shuffles, whose seeds can be compared, orders what is sharded."""
    upstream = [node for shard in shards(dataset) for node in nodes(shard)]
    if dataset.options().deterministic is False or any(map(_may_be_unordered, upstream)):
        return False
    inside = (operation for node in upstream for operation in operations(node))
    return not any(re.search("Shuffle|Random|Unordered", name) for name in inside)


def source_of(dataset: Any) -> Any:
    """The pipeline without its last stages, as far as those pass every row on."""
    while any(
        re.fullmatch(stage, kind(dataset)) for stage in (_ONE_FOR_ONE, _BATCHING, "_RepeatDataset")
    ):
        dataset = dataset._input_dataset
    return dataset


def plain_arrays(dataset: Any) -> tuple[Any, ...] | None:
    """The arrays of a pipeline that only shuffles and batches them, and so has just their rows."""
    *stages, source = nodes(dataset)
    batchings = [stage for stage in stages if kind(stage) == "_BatchDataset"]
    if kind(source) != "_TensorSliceDataset" or len(batchings) != 1 or has_file_cache(dataset):
        return None
    is_plain = (
        all(_ONLY_ORDERING.fullmatch(kind(stage)) for stage in stages if stage is not batchings[0])
        and all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(source.element_spec))
        and not batchings[0]._drop_remainder
    )
    return tuple(source._tensors) if is_plain else None


def _last_batching(dataset: Any) -> Any:
    while _ONE_FOR_ONE.fullmatch(kind(dataset)):
        dataset = dataset._input_dataset
    return dataset if _BATCHING.fullmatch(kind(dataset)) else None


def batch_size(dataset: Any) -> int | None:
    batching = _last_batching(dataset)
    return None if batching is None else int(batching._batch_size)


def count_rows(dataset: Any) -> int | None:
    """Of a batched pipeline, if that is known without running it."""
    batching = _last_batching(dataset)
    if batching is None or batching.cardinality() < 0:
        return None
    if batching._drop_remainder:
        return int(batching.cardinality() * batching._batch_size)
    return int(batching._input_dataset.cardinality())


def detached(dataset: Any) -> Any:
    """A copy to look at. Each pass over the original moves its seeded shuffles on."""
    if not set(shuffle_seeds(dataset)) - {(0, 0)}:
        return dataset
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
    try:
        serialized = dataset._as_serialized_graph(external_state_policy=ignore).numpy()
        graph = tf.compat.v1.GraphDef.FromString(serialized)
        for node in graph.node:
            if node.op == "ShuffleDatasetV3":
                node.op = "ShuffleDataset"  # This one has its own generator of seeds.
                del node.input[4:]
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    except tf.errors.OpError:  # Over 2 GiB, or holding what TensorFlow cannot copy.
        return dataset
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def prefetched(dataset: Any, batches: int = 2) -> Any:
    """TensorFlow adds this by itself only when it autotunes. A generator may lose what it gave."""
    return dataset if is_generated(dataset) else dataset.prefetch(batches)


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
