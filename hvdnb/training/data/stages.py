"""Takes a tf.data pipeline apart into its stages, and puts a stage onto another input.

The functions are used as they were traced. Tracing them again would see today's globals.
"""

import re
from enum import Enum
from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import nest, structure

from hvdnb.training.data import pipelines

Seeds = tuple[int, int]
_READERS = re.compile("(TFRecord|TextLine|FixedLengthRecord)DatasetV2")
_DECODING = re.compile("Decode|ReadFile|Parse|PyFunc|Resize|Image")
_READING = re.compile("(Record|TextLine|CSV)Dataset")


class Role(Enum):
    """What a stage does with the elements. The values match the names of TensorFlow's classes."""

    MAP = "_(Parallel)?MapDataset"
    BATCH = "_(Parallel|Padded)?BatchDataset"
    SHUFFLE = "_ShuffleDataset"
    REPEAT = "_RepeatDataset"
    # Keeps elements by their place.
    SLICE = "_(Take|Skip|Shard)Dataset"
    # Keeps elements by their content.
    FILTER = "_(Filter|IgnoreErrors)Dataset"
    EXPAND = "_(FlatMap|Interleave|ParallelInterleave|Unbatch)Dataset|ParallelInterleaveDataset"
    CACHE = "CacheDataset"
    COUNT = "_AssertCardinalityDataset"
    PASS = "_(Prefetch|Options)Dataset"


def role_of(node: Any) -> Role | None:
    """None for a stage that cannot be made again."""
    role = next((role for role in Role if re.fullmatch(role.value, pipelines.kind(node))), None)
    if role == Role.CACHE and tf.get_static_value(node._filename):
        return None
    # Such an order exists only in the stage itself, and a split into two sets may rely on it.
    is_secret = role == Role.SHUFFLE and not reshuffles(node) and seeds_of(node) == (0, 0)
    return None if is_secret else role


def seeds_of(shuffle: Any) -> Seeds:
    return int(shuffle._seed), int(shuffle._seed2)


def reshuffles(shuffle: Any) -> bool:
    return shuffle._reshuffle_each_iteration is not False


def decodes(node: Any) -> bool:
    return any(map(_DECODING.search, pipelines.operations(node)))


def reads_files(node: Any) -> bool:
    return any(map(_READING.search, pipelines.operations(node)))


def unroll(dataset: Any) -> tuple[Any, list[Any]]:
    """The source, and the stages that follow it in a line."""
    found: list[Any] = []
    while True:
        if _READERS.fullmatch(pipelines.kind(dataset)):
            dataset = dataset._impl
        elif role_of(dataset):
            found.insert(0, dataset)
            dataset = dataset._input_dataset
        elif _zips_decoded_rows(dataset):
            dataset = _zipped_before_maps(dataset)
        else:
            return dataset, found


def _last_maps(dataset: Any) -> list[Any]:
    maps: list[Any] = []
    while role_of(dataset) == Role.MAP:
        maps.insert(0, dataset)
        dataset = dataset._input_dataset
    return maps


def _zips_decoded_rows(dataset: Any) -> bool:
    if pipelines.kind(dataset) != "_ZipDataset":
        return False
    return any(decodes(m) for part in nest.flatten(dataset._datasets) for m in _last_maps(part))


def _zipped_before_maps(zipped: Any) -> Any:
    """zip(a.map(f), b) as zip(a, b).map(...), which gives the same elements."""
    parts = nest.flatten(zipped._datasets)
    chains = list(map(_last_maps, parts))
    inputs = [c[0]._input_dataset if c else part for c, part in zip(chains, parts, strict=True)]

    def through(maps: list[Any], element: Any) -> Any:
        for node in maps:
            given = structure.to_tensor_list(node._input_dataset.element_spec, element)
            results = node._map_func.function(*given)
            element = structure.from_compatible_tensor_list(node.element_spec, results)
        return element

    @tf.autograph.experimental.do_not_convert
    def all_maps(*elements: Any) -> Any:
        return nest.pack_sequence_as(zipped._datasets, list(map(through, chains, elements)))

    return tf.data.Dataset.zip(tuple(inputs)).map(all_maps, tf.data.AUTOTUNE)


def shuffled(node: Any, dataset: Any, seeds: Seeds, again: bool) -> Any:
    """With `again`, each repetition has a new order."""
    variant = tf.raw_ops.ShuffleDataset(
        input_dataset=dataset._variant_tensor,
        buffer_size=node._buffer_size,
        seed=seeds[0],
        seed2=seeds[1],
        reshuffle_each_iteration=again,
        **dataset._flat_structure,
    )
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def applied(node: Any, dataset: Any) -> Any:
    """The stage on another input, always in a fixed order. Not for a shuffle."""
    kind, role = pipelines.kind(node), role_of(node)
    if node._functions():
        return _with_function(node, dataset)
    if kind == "_PaddedBatchDataset":
        shapes, values = node._padded_shapes, node._padding_values
        return dataset.padded_batch(node._batch_size, shapes, values, node._drop_remainder)
    if role == Role.BATCH:
        return dataset.batch(node._batch_size, node._drop_remainder)
    if kind == "_ShardDataset":
        return dataset.shard(node._num_shards, node._index)
    if kind in ("_TakeDataset", "_SkipDataset", "_RepeatDataset"):
        return getattr(dataset, kind.removesuffix("Dataset")[1:].lower())(node._count)
    if kind == "_IgnoreErrorsDataset":
        return dataset.ignore_errors()
    if kind == "_UnbatchDataset":
        return dataset.unbatch()
    if role == Role.CACHE:
        return dataset.cache()
    assert role in (Role.PASS, Role.COUNT), kind
    return dataset


def _with_function(node: Any, dataset: Any) -> Any:
    kind, function = pipelines.kind(node), node._functions()[0].function
    given = {"input_dataset": dataset._variant_tensor, "other_arguments": function.captured_inputs}
    given |= node._flat_structure
    if kind == "_FilterDataset":
        variant = tf.raw_ops.FilterDataset(**given, predicate=function)
    elif kind == "_FlatMapDataset":
        variant = tf.raw_ops.FlatMapDataset(**given, f=function)
    elif kind == "_MapDataset":
        variant = tf.raw_ops.MapDataset(**given, f=function, preserve_cardinality=True)
    elif kind == "_ParallelMapDataset":
        variant = tf.raw_ops.ParallelMapDatasetV2(
            **given,
            f=function,
            num_parallel_calls=node._num_parallel_calls,
            deterministic="true",
            preserve_cardinality=True,
        )
    else:
        given |= {"cycle_length": node._cycle_length, "block_length": node._block_length}
        if kind == "_InterleaveDataset":
            variant = tf.raw_ops.InterleaveDataset(**given, f=function)
        else:
            variant = tf.raw_ops.ParallelInterleaveDatasetV4(
                **given,
                f=function,
                buffer_output_elements=tf.data.AUTOTUNE,
                prefetch_input_elements=tf.data.AUTOTUNE,
                num_parallel_calls=vars(node).get("_num_parallel_calls", node._cycle_length),
                deterministic="true",
            )
    return tf.data.experimental.from_variant(variant, node.element_spec)


def is_listable(source: Any) -> bool:
    """Whether `as_arrays` works on it, and takes little time."""
    specs = tf.nest.flatten(source.element_spec)
    return (
        source.cardinality() > 0
        and all(isinstance(s, tf.TensorSpec) and s.shape.is_fully_defined() for s in specs)
        and not any(decodes(node) or reads_files(node) for node in pipelines.nodes(source))
    )


def as_arrays(source: Any) -> Any:
    return source.batch(source.cardinality()).get_single_element()


def reordered(source: Any, places: Any) -> Any:
    arrays = tf.nest.map_structure(lambda array: tf.gather(array, places), as_arrays(source))
    return tf.data.Dataset.from_tensor_slices(arrays)
