"""Lets a model take steps that leave no trace: in variables, attributes or random states."""

import functools
import io
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from horovod.tensorflow import mpi_ops
from tensorflow.python.eager import context

from hvdnb.internals.horovod import HOROVOD
from hvdnb.internals.keras import all_layers
from hvdnb.training.gradients.optimizers import IS_KERAS_2, is_built
from hvdnb.training.model_state.layer_constants import is_keras_own
from hvdnb.training.model_state.replicas import weights_of
from hvdnb.training.model_state.variable_snapshots import unchanged_variables

_PLAIN = (bool, int, float, str, bytes, np.generic, np.ndarray, tf.Tensor, type(None))
_GLOBAL_GENERATOR = "global_seed_generator"


class OwnCollective(Exception):
    """The model calls Horovod itself, so a rank cannot run it alone."""


class _NoCollectives:
    def __getattr__(self, name: str) -> Any:
        raise OwnCollective


@contextmanager
def without_collectives() -> Iterator[None]:
    library = mpi_ops.MPI_LIB
    HOROVOD.patch(mpi_ops, "MPI_LIB", _NoCollectives())
    try:
        yield
    finally:
        HOROVOD.patch(mpi_ops, "MPI_LIB", library)


class _Contents:
    """What some containers hold, and those inside them. They are refilled in place."""

    def __init__(self, *containers: Any) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}
        for container in containers:
            self._add(container)

    def _add(self, value: Any) -> None:
        if id(value) in self._saved or not isinstance(value, list | dict | set):
            return
        if isinstance(value, dict):
            self._saved[id(value)] = value, dict(value)
        else:
            self._saved[id(value)] = value, list(value)
        for item in value.values() if isinstance(value, dict) else value:
            self._add(item)

    def restore(self) -> None:
        for container, content in self._saved.values():
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict | set):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN)


class _Attributes:
    """The plain data in a layer of the user's, such as a counter or a list of what it has seen."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._size = layer, self._size_of(layer)
        self._values = {
            name: value
            for name, value in vars(layer).items()
            if name not in _keras_attributes() and _is_plain(value)
        }
        self._contents = _Contents(*self._values.values())

    @staticmethod
    def _size_of(layer: Any) -> tuple[bool, int, int]:
        return layer.built, len(weights_of(layer)), len(list(all_layers(layer)))

    def restore(self) -> None:
        if self._size_of(self._layer) == self._size:  # What a layer sets as it is built stays.
            vars(self._layer).update(self._values)
            self._contents.restore()


@functools.cache
def _keras_attributes() -> frozenset[str]:
    return frozenset(vars(keras.Model(name="blank")))


class Isolation:
    """Remembers how a model stood."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._unbuilt: dict[int, _Contents] = {}

    @contextmanager
    def for_one_run(self) -> Iterator[None]:
        model = self._model
        layers = [_Attributes(each) for each in all_layers(model) if not is_keras_own(each)]
        try:
            with unchanged_variables(weights_of(model)):
                yield
        finally:
            for layer in layers:
                layer.restore()

    def watch(self, optimizer: Any) -> None:
        """An optimizer that has no slots yet will have none afterwards."""
        while optimizer is not None and not IS_KERAS_2:
            if not is_built(optimizer) and id(optimizer) not in self._unbuilt:
                self._unbuilt[id(optimizer)] = _Contents(vars(optimizer), vars(optimizer._tracker))
            optimizer = getattr(optimizer, "inner_optimizer", None)

    def end(self) -> None:
        for contents in self._unbuilt.values():
            contents.restore()


@contextmanager
def _unchanged_random_states() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        # TensorFlow draws each eager operation's seed from this.
        if seeds := getattr(context.context(), "_rng", None):
            undo.callback(seeds.setstate, seeds.getstate())
        if not IS_KERAS_2:
            from keras.src.backend.common import global_state

            # It is made at its first use, with a seed from Python's generator.
            generator = global_state.get_global_attribute(_GLOBAL_GENERATOR)
            undo.callback(global_state.set_global_attribute, _GLOBAL_GENERATOR, generator)
        yield


@contextmanager
def isolated(model: Any) -> Iterator[Isolation]:
    """Inside, everything runs eagerly, which costs no trace, and what it prints is dropped."""
    isolation = Isolation(model)
    with ExitStack() as undo:
        undo.callback(isolation.end)
        undo.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        undo.enter_context(_unchanged_random_states())
        undo.enter_context(unchanged_variables())
        undo.enter_context(redirect_stdout(io.StringIO()))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        yield isolation
