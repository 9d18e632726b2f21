"""What a model holds in its attributes, however deep, whether or not Keras tracks it."""

from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from hvdnb.internals.keras import direct_sublayers

VARIABLE_TYPES = (tf.Variable, getattr(keras, "Variable", tf.Variable))
_LIBRARIES = ("builtins", "horovod", "hvdnb", "keras", "numpy", "tensorflow", "tf_keras")
# Plain objects may lead anywhere, as a logger does to all other loggers.
_HOLDERS_DEEP = 4
_LONG = 1000


class Held(NamedTuple):
    """A value, the way to it from the model, and the object or container that has it."""

    path: str
    value: Any
    owner: Any
    key: Any


def is_users(class_or_function: Any) -> bool:
    module = getattr(class_or_function, "__module__", None) or "__main__"
    return module.partition(".")[0] not in _LIBRARIES


def sublayers(layer: Any) -> list[Any]:
    inner = direct_sublayers(layer)
    return [each for each in inner if not isinstance(each, keras.metrics.Metric)]


def walk(model: Any) -> Iterator[Held]:
    """Nearest first, so that a value with several paths is met under its shortest."""
    seen = {id(model)}
    waiting = deque([("", model, 0)])
    while waiting:
        path, owner, holders = waiting.popleft()
        for step, key, value in _contents(owner):
            held = Held((path + step).removeprefix("."), value, owner, key)
            if isinstance(value, int | float):
                yield held
            elif id(value) not in seen:
                seen.add(id(value))
                yield held
                if isinstance(value, keras.metrics.Metric | keras.callbacks.Callback):
                    continue
                if isinstance(value, keras.layers.Layer | Mapping | list | tuple | deque):
                    waiting.append((held.path, value, holders))
                elif _is_holder(value) and holders < _HOLDERS_DEEP:
                    waiting.append((held.path, value, holders + 1))


def _is_holder(value: Any) -> bool:
    if isinstance(value, type | ModuleType | FunctionType) or hasattr(
        type(value), "apply_gradients"
    ):
        return False
    return is_users(type(value)) or type(value) is tf.Module


def _contents(owner: Any) -> list[tuple[str, Any, Any]]:
    if isinstance(owner, Mapping):
        return [
            (f"[{key if isinstance(key, str | int) else index!r}]", key, value)
            for index, (key, value) in enumerate([] if _is_data(owner) else owner.items())
        ]
    if isinstance(owner, list | tuple | deque):
        items = [] if _is_data(owner) else owner
        return [(f"[{index}]", index, value) for index, value in enumerate(items)]
    named = dict(getattr(owner, "__dict__", {}))
    for slot in getattr(type(owner), "__slots__", ()):
        if not slot.startswith("__"):
            named[slot] = getattr(owner, slot, None)
    public = [(f".{name}", name, value) for name, value in named.items() if name[0] != "_"]
    private = [(f".{name}", name, value) for name, value in named.items() if name[0] == "_"]
    # Before the private names, under which each Keras version files the layers in its own way.
    layers = sublayers(owner) if isinstance(owner, keras.layers.Layer) else []
    return [*public, *((f".layers[{i}]", i, layer) for i, layer in enumerate(layers)), *private]


def _is_data(container: Any) -> bool:
    """Such as a vocabulary, which would take long to search."""
    values = container.values() if isinstance(container, Mapping) else container
    return len(container) > _LONG and isinstance(next(iter(values)), str | bytes | int | float)
