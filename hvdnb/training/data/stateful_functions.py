"""Finds a pipeline's functions whose result depends on their earlier calls.

Such a function has to see every element, so its pipeline cannot be split among the ranks.
"""

import dis
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import script_ops

from hvdnb.training.data import pipelines

_WRITING = re.compile("Assign.*VariableOp|ResourceScatter|LookupTableInsert")
_READING = re.compile("ReadVariableOp|ResourceGather|LookupTable(Find|Size)")


def has_any(dataset: Any) -> bool:
    return any(
        _returns_what_it_wrote(body, outputs) or any(map(_calls_a_reader, body))
        for node in pipelines.nodes(dataset)
        if any(_WRITING.match(name) or "PyFunc" in name for name in pipelines.operations(node))
        for body, outputs in _functions(node)
    )


def _functions(node: Any) -> Iterator[tuple[Sequence[Any], Iterable[str]]]:
    """The operations and the outputs of each, and of those that it calls."""
    for graph in pipelines.graphs_of(node):
        definition = graph.as_graph_def(add_shapes=True)
        yield definition.node, [output.name for output in graph.outputs]
        for called in definition.library.function:
            yield called.node_def, called.ret.values()


def _returns_what_it_wrote(body: Sequence[Any], outputs: Iterable[str]) -> bool:
    """A counter that only counts does no harm, and neither does a random state."""
    written = {each.input[0] for each in body if _WRITING.match(each.op)}
    unseen, waiting = {each.name: each for each in body}, list(outputs)
    while waiting:
        # This also passes over "^name", which only has to run first.
        if operation := unseen.pop(waiting.pop().split(":")[0], None):
            is_read = _READING.match(operation.op) and operation.input[0] in written
            if is_read and not _is_seed(operation):
                return True
            waiting += operation.input
    return False


def _is_seed(read: Any) -> bool:
    """Keras keeps two integers."""
    shapes = [tf.TensorShape(shape) for shape in read.attr["_output_shapes"].list.shape]
    return shapes == [[2]] and "dtype" in read.attr and tf.DType(read.attr["dtype"].type).is_integer


def _calls_a_reader(operation: Any) -> bool:
    """Python code that ignores its arguments, or calls `next`, takes its rows from a stream."""
    if "PyFunc" not in operation.op:
        return False
    if all(name.startswith("^") for name in operation.input):
        return True
    function = script_ops._py_funcs._funcs.get(operation.attr["token"].s.decode())
    function = inspect.unwrap(getattr(function, "_func", function))
    code = getattr(function, "__code__", None)
    if code is None:
        return False
    arguments = inspect.getargs(code)
    given = {*arguments.args[inspect.ismethod(function) :], arguments.varargs}
    loads = (each.argval for each in dis.get_instructions(code) if each.opname.startswith("LOAD_"))
    return "next" in code.co_names or given.isdisjoint(filter(None, tf.nest.flatten(list(loads))))
