"""Puts back every TensorFlow variable that eager code has touched, wherever the user keeps it."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from hvdnb.internals.tensorflow import TENSORFLOW


class Snapshot:
    """The value that each variable had when it was first used, or made."""

    def __init__(self) -> None:
        self._values: dict[int, tuple[Any, Any]] = {}

    def add(self, handle: Any, dtype: Any) -> None:
        if id(handle) not in self._values:
            with tf.init_scope():
                # This copies nothing until the variable is written, and spares a GPU's memory.
                value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
                with tf.device("CPU:0"):
                    self._values[id(handle)] = handle, tf.identity(value)

    def restore(self) -> None:
        for handle, value in self._values.values():
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


@contextmanager
def unchanged_variables(more: Iterable[Any] = ()) -> Iterator[Snapshot]:
    """`more` are variables that traced functions may write, which goes unseen."""
    snapshot, thread = Snapshot(), threading.get_ident()
    previous = BaseResourceVariable.handle  # Those made inside a trace have only this base.

    def handle(variable: Any) -> Any:
        # Every read and write asks for this first.
        found = previous.fget(variable)
        if threading.get_ident() == thread and isinstance(found, tf.__internal__.EagerTensor):
            snapshot.add(found, variable.dtype)
        return found

    TENSORFLOW.patch(BaseResourceVariable, "handle", property(handle))
    try:
        for variable in more:
            getattr(variable, "handle", None)
        yield snapshot
    finally:
        TENSORFLOW.patch(BaseResourceVariable, "handle", previous)
        snapshot.restore()
