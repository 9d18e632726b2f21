"""A digest of all that a tf.data pipeline is made of: arrays, functions, what they capture, files.

Pipelines with equal digests hold the same rows, so nobody has to read them to find that out.
Seeds are left out: they change the order and the augmentation, but not whose rows they are.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import tensorflow as tf

from hvdnb.training.data import pipelines
from hvdnb.training.data.hashing import (
    array_digest,
    content_digest,
    digest,
    hash_rows,
    unordered_digest,
)

# Nodes whose attributes are known to say all about them.
_KNOWN = re.compile(
    "_?(Tensor|TensorSlice|Range|Random|Zip|Concatenate|Map|ParallelMap|FlatMap|Interleave"
    "|ParallelInterleave|DirectedInterleave|Filter|Batch|ParallelBatch|PaddedBatch|Unbatch"
    "|DenseToRagged|Window|GroupByWindow|Shuffle|Repeat|Take|TakeWhile|Skip|Shard|Cache|Prefetch"
    "|Options|Restructured|Normalized|AssertCardinality|IgnoreErrors|TFRecord|TextLine"
    "|FixedLengthRecord|Csv)Dataset(V2)?"
)
_OF_NO_ACCOUNT = re.compile("_variant_tensor_attr|_seed2?|_name|_index|_self_.*|[a-z].*")
# What these give is not in the graph.
_HIDING = re.compile("PyFunc|GeneratorDataset|Horovod|Timestamp")
_READING_FILES = re.compile("File|Record|TextLine|CSV|Csv|LoadDataset|Snapshot")
_TABLE_TYPES = (tf.string, tf.int64, tf.int32, tf.float32)
_UNSTABLE_ATTRIBUTES = ("seed", "seed2", "metadata", "shared_name", "token", "config_proto")


@dataclass(frozen=True)
class PipelineDigest:
    """What one rank tells the others about its pipeline."""

    content: int
    # The count and the index of each shard, which `content` leaves out.
    shards: tuple[tuple[int, int], ...]
    # False if a part of the pipeline cannot be seen, such as Python code.
    is_complete: bool


def describe(dataset: Any, spans_hosts: bool, source: Any = None) -> PipelineDigest:
    """With a `source`, the digest is that of the stages after it."""
    left_out = {id(node) for node in pipelines.nodes(source)} if source is not None else set()
    nodes = [node for node in pipelines.nodes(dataset) if id(node) not in left_out]
    reader = _Reader()
    marks = [reader.node(node) for node in nodes]
    if reader.reads_files:
        texts = [*reader.texts, *_source_texts(dataset)]
        marks.append(folders_digest(texts, spans_hosts))
    shards = [(int(n._num_shards), int(n._index)) for n in nodes if "_num_shards" in vars(n)]
    return PipelineDigest(digest(marks), tuple(shards), reader.is_complete)


def folders_digest(paths: Iterable[Any], spans_hosts: bool) -> int:
    """Equal if the same paths mean the same files. Each host may have a disk of its own."""
    if not spans_hosts:
        return digest(os.getcwd())
    names = list(map(os.fsdecode, paths))
    folders = {os.path.dirname(name) or "." for name in names if "://" not in name}
    found = [(folder, os.stat(folder)) for folder in sorted(folders) if os.path.isdir(folder)]
    return digest([(folder, status.st_ino, status.st_mtime_ns) for folder, status in found])


def sources_digest(dataset: Any) -> int | None:
    """Of the arrays that it starts from, in any order. Files count by name, as folders move."""
    total = []
    for tensor in _source_tensors(dataset):
        if tensor.dtype == tf.string:
            tensor = tf.strings.regex_replace(tensor, ".*/", "")
        total.append(content_digest((tensor,)))
    return digest(total) if total else None


def functions_digest(dataset: Any) -> int | None:
    """Of what its maps and filters do. None if some of that cannot be seen."""
    reader = _Reader()
    graphs = [graph for node in pipelines.nodes(dataset) for graph in pipelines.graphs_of(node)]
    marks = list(map(reader.function, graphs))
    return digest(marks) if reader.is_complete else None


def _source_tensors(dataset: Any) -> list[Any]:
    slices = (n for n in pipelines.nodes(dataset) if pipelines.kind(n) == "_TensorSliceDataset")
    return [tensor for node in slices for tensor in node._tensors if tensor.dtype != tf.variant]


def _source_texts(dataset: Any) -> list[bytes]:
    texts = (tensor for tensor in _source_tensors(dataset) if tensor.dtype == tf.string)
    return [text for tensor in texts for text in np.asarray(tensor).flat]


def _is_message(operation: Any) -> bool:
    """That of one of TensorFlow's assertions, which names tensors by their numbered layers."""
    is_text = operation.op == "Const" and operation.attr["dtype"].type == tf.string
    return is_text and bool(re.search(r"(^|/)(Assert|assert_\w+)(_\d+)?/", operation.name))


class _Reader:
    """Digests nodes, and notes on the way what it could not see and which paths occur."""

    def __init__(self) -> None:
        self.is_complete = True
        self.reads_files = False
        self.texts: list[bytes] = []

    def node(self, node: Any) -> int:
        kind = pipelines.kind(node)
        self.reads_files |= bool(_READING_FILES.search(kind))
        if not _KNOWN.fullmatch(kind):
            self.is_complete = False
        values = [
            self._value(value)
            for name, value in vars(node).items()
            if not _OF_NO_ACCOUNT.fullmatch(name)
        ]
        return digest(kind, values, list(map(self.function, pipelines.graphs_of(node))))

    def _value(self, value: Any) -> Any:
        if isinstance(value, list | tuple | dict):
            return [self._value(item) for item in tf.nest.flatten(value)]
        if isinstance(value, tf.Tensor | np.ndarray):
            return self._tensor(tf.convert_to_tensor(value))
        return value if isinstance(value, int | float | str | bytes) else None

    def _tensor(self, tensor: Any) -> int:
        if tensor.dtype in (tf.resource, tf.variant):
            self.is_complete = False
            return 0
        if tensor.dtype == tf.string:
            self.texts += np.atleast_1d(np.asarray(tensor, object)).ravel().tolist()
        return array_digest(tensor)

    def function(self, graph: Any) -> int:
        definition = graph.as_graph_def()
        library = {function.signature.name: function for function in definition.library.function}
        variables = {id(variable.handle): variable for variable in graph.variables}
        captured = [
            self._resource(tensor, variables.get(id(tensor)))
            if tensor.dtype == tf.resource
            else self._tensor(tensor)
            for tensor in graph.external_captures
        ]
        return digest(self._operations(definition.node, library), captured)

    def _resource(self, handle: Any, variable: Any) -> int:
        if variable is not None:
            return 0 if "seed_generator" in variable.name else self._tensor(variable.read_value())
        for key_type, value_type in product(_TABLE_TYPES[:3], _TABLE_TYPES):
            try:
                # A lookup raises for the wrong types, where an export would abort the process.
                tf.raw_ops.LookupTableFindV2(
                    table_handle=handle,
                    keys=tf.zeros([0], key_type),
                    default_value=tf.zeros([], value_type),
                )
                keys, values = tf.raw_ops.LookupTableExportV2(
                    table_handle=handle, Tkeys=key_type, Tvalues=value_type
                )
            except tf.errors.OpError:
                continue
            return unordered_digest(hash_rows(keys) * (hash_rows(values) | np.uint64(1)))
        self.is_complete = False
        return 0

    def _operations(self, operations: Any, library: dict[str, Any], arguments: Any = ()) -> int:
        """By position, since names are numbered by what a process has built before."""
        positions = {each.name: index for index, each in enumerate([*arguments, *operations])}
        marks = []
        for operation in operations:
            self.reads_files |= bool(_READING_FILES.search(operation.op))
            if _HIDING.search(operation.op):
                self.is_complete = False
            if _is_message(operation):
                continue
            ends = (name.lstrip("^").partition(":") for name in operation.input)
            inputs = [(positions.get(name, name), output) for name, _, output in ends]
            attributes = [
                (name, self._attribute(value, library))
                for name, value in sorted(operation.attr.items())
                if name not in _UNSTABLE_ATTRIBUTES and not name.startswith("_")
            ]
            marks.append((operation.op, inputs, attributes))
        return digest(marks)

    def _attribute(self, value: Any, library: dict[str, Any]) -> Any:
        names = [function.name for function in (value.func, *value.list.func) if function.name]
        if not set(names) <= set(library):
            self.is_complete = False
            return None
        if names:
            called = [library[name] for name in names]
            return [self._operations(f.node_def, library, f.signature.input_arg) for f in called]
        self.texts += value.tensor.string_val
        return array_digest(np.frombuffer(value.SerializeToString(deterministic=True), np.uint8))
