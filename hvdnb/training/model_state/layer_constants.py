"""What decides a model's function beside its weights: vocabularies, adapted statistics, arrays
that a layer keeps, and the arguments of its layers, losses and optimizers."""

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
import tensorflow as tf

from hvdnb.training.data.hashing import array_digest, digest, hash_rows, unordered_digest

# What Keras's own objects derive from their arguments, or learn in `adapt`.
_OF_LOOKUPS = ("lookup_table", "input_vocabulary", "_frozen_vocab_size")
_OF_TF_IDF = ("idf_weights", "idf_weights_const")
_STATISTICS = ("mean", "variance", "input_mean", "input_variance", "bin_boundaries")
LEARNED = (*_OF_LOOKUPS, *_OF_TF_IDF, *_STATISTICS)
_DERIVED = (*LEARNED, "_learning_rate", "_fn_kwargs", "_trainable")
_STEPS = ("call", "train_step", "test_step", "predict_step", "compute_loss")
_table_digests: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


@dataclass(frozen=True)
class Constant:
    """An attribute of a layer, a loss or an optimizer."""

    owner: Any
    attribute: str
    digest: int

    @property
    def name(self) -> str:
        attribute = "vocabulary" if self.attribute == "lookup_table" else self.attribute
        return f"{getattr(self.owner, 'name', type(self.owner).__name__)}/{attribute.lstrip('_')}"

    @property
    def value(self) -> Any:
        return vars(self.owner)[self.attribute]

    def packed(self) -> Any:
        """The value in a form that can be pickled."""
        value = self.value
        if isinstance(value, tf.lookup.StaticHashTable):
            keys, values = value.export()
            return _Table(keys, values, value.default_value)
        if isinstance(value, tf.Variable):
            return value.read_value()
        return list(value) if isinstance(value, list) else value

    def replace(self, packed: Any) -> None:
        if isinstance(packed, _Table):
            entries = tf.lookup.KeyValueTensorInitializer(packed.keys, packed.values)
            packed = tf.lookup.StaticHashTable(entries, packed.default)
        if isinstance(self.value, tf.Variable) and self.value.shape == packed.shape:
            self.value.assign(packed)
        elif isinstance(self.value, tf.Variable):
            vars(self.owner)[self.attribute] = tf.Variable(packed, self.value.trainable)
        else:
            vars(self.owner)[self.attribute] = packed


@dataclass(frozen=True)
class _Table:
    keys: Any
    values: Any
    default: Any


def is_keras_own(thing: Any) -> bool:
    """Of a class, an instance or a function."""
    return (getattr(thing, "__module__", "") or "").startswith(("keras.", "tf_keras."))


def constants_of(owners: Iterable[Any]) -> dict[tuple[int, str], Constant]:
    """By the owner's position and the attribute, since names differ between ranks."""
    found = {}
    for position, owner in enumerate(owners):
        for attribute, value in _candidates(owner):
            if (mark := _digest(value, is_keras_own(owner))) is not None:
                found[position, attribute] = Constant(owner, attribute, mark)
    return found


def _candidates(owner: Any) -> Iterator[tuple[str, Any]]:
    cls: type = type(owner)
    arguments, written = _arguments(cls), _written_by_steps(cls)
    is_users = not is_keras_own(owner)
    for name, value in vars(owner).items():
        is_setting = name in arguments or name in _DERIVED
        if name not in written and (is_setting or (is_users and _is_array_or_table(value))):
            yield name, value


def _is_array_or_table(value: Any) -> bool:
    return isinstance(value, np.ndarray | tf.Tensor | tf.Variable | tf.lookup.StaticHashTable)


@functools.lru_cache(maxsize=512)
def _arguments(cls: type) -> frozenset[str]:
    """Names and seeds may differ by rank, and initializers have had their say."""
    constructors = [vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)]
    names = {name for each in constructors for name in inspect.signature(each).parameters}
    return frozenset(
        name
        for name in names - {"name", "batch_size", "inputs", "outputs", "layers"}
        if "seed" not in name and "initializer" not in name
    )


@functools.lru_cache(maxsize=512)
def _written_by_steps(cls: type) -> frozenset[str]:
    """Such as the attention scores of the last batch, which are no part of the function."""
    methods = (inspect.unwrap(getattr(cls, name)) for name in _STEPS if hasattr(cls, name))
    return frozenset(
        instruction.argval
        for method in methods
        if inspect.isfunction(method) and not is_keras_own(method)
        for instruction in dis.get_instructions(method)
        if instruction.opname == "STORE_ATTR"
    )


def _digest(value: Any, is_keras_attribute: bool) -> int | None:
    """None for what is no constant, or cannot be compared."""
    if isinstance(value, tf.lookup.StaticHashTable):
        if value not in _table_digests:
            keys, values = map(hash_rows, value.export())
            _table_digests[value] = unordered_digest(keys * (values | np.uint64(1)))
        return _table_digests[value]
    if isinstance(value, tf.Variable):
        # Keras 2 keeps weights and rates so. Whole numbers are counters.
        is_loose = keras.__name__ == "keras" and value.dtype.is_floating
        return array_digest(value.read_value()) if is_loose else None
    if isinstance(value, np.ndarray | tf.__internal__.EagerTensor):
        is_plain = value.dtype not in (tf.resource, tf.variant) if tf.is_tensor(value) else True
        return array_digest(value) if is_plain else None
    if isinstance(value, list | dict) and not is_keras_attribute:
        # A list of the user's may collect things. One of words is a vocabulary.
        is_vocabulary = value and all(isinstance(item, str) for item in value)
        return digest(list(value)) if is_vocabulary else None
    plain = _plain(value)
    return None if plain is NotImplemented else digest(plain)


def _plain(value: Any) -> Any:
    if isinstance(value, str) and "/" in value and len(value) > 1:
        return "a path"  # Each rank may have its own copy of a file.
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        return value
    if isinstance(value, np.ndarray | tf.__internal__.EagerTensor):
        return array_digest(value)
    if isinstance(value, list | tuple | dict):
        items = list(map(_plain, value.values() if isinstance(value, dict) else value))
        return NotImplemented if any(item is NotImplemented for item in items) else items
    if inspect.isfunction(value):
        return value.__name__
    schedule = keras.optimizers.schedules.LearningRateSchedule
    if isinstance(value, keras.regularizers.Regularizer | keras.constraints.Constraint | schedule):
        return type(value).__name__, _plain(vars(value))
    return NotImplemented
