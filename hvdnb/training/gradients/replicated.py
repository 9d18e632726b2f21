"""Which variables were last updated with the gradients of all ranks, and so are equal on all."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

import tensorflow as tf

# Those whose gradients a tape has combined, and no optimizer has applied yet.
_combined: WeakValueDictionary[int, Any] = WeakValueDictionary()
_replicas: WeakValueDictionary[int, Any] = WeakValueDictionary()


def _by_key(variables: Iterable[Any]) -> dict[int, Any]:
    """A Keras 3 variable counts as the TensorFlow variable that it wraps."""
    values = (each if isinstance(each, tf.Variable) else _inner(each) for each in variables)
    return {id(value): value for value in values if isinstance(value, tf.Variable)}


def _inner(variable: Any) -> Any:
    return getattr(variable, "_value", None)


def note_combined(variables: Iterable[Any]) -> None:
    _combined.update(_by_key(variables))


def take_combined(variables: Iterable[Any]) -> bool:
    """Whether a tape has combined the gradients of all of these."""
    if not _combined:
        return False
    taken = [_combined.pop(key, None) for key in _by_key(variables)]
    return all(variable is not None for variable in taken)


def note_update(variables: Iterable[Any], is_shared: bool) -> None:
    if is_shared:
        _replicas.update(_by_key(variables))
    elif _replicas:
        for key in _by_key(variables):
            _replicas.pop(key, None)


def are_all(variables: Iterable[Any]) -> bool:
    keys = _by_key(variables)
    return bool(keys) and all(key in _replicas for key in keys)
