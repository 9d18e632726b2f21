"""State of a run that is not among Keras's weights: plain variables, rates and counters."""

import pickle
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdnb.training.checkpoints.optimizer_state import rate_of
from hvdnb.training.checkpoints.pairing import paired
from hvdnb.training.gradients.optimizers import (
    IS_KERAS_2,
    optimizer_variables,
    optimizers_by_path,
    optimizers_of,
)
from hvdnb.training.gradients.reduction import variable_key
from hvdnb.training.model_state import attributes, replicas
from hvdnb.worker import exchange
from hvdnb.worker.context import worker

_KERAS_OWN = (
    *("built", "stop_training", "_called", "_is_compiled", "_steps_per_execution"),
    *("_train_counter", "_test_counter", "_predict_counter"),
)


def rate_path(optimizer_path: str) -> str:
    return f"{optimizer_path}.learning_rate"


def variables_of(model: Any) -> dict[str, Any]:
    tracked = set(map(variable_key, [*replicas.weights_of(model), *replicas.seed_states(model)]))
    found = {}
    for path, value, owner, key in attributes.walk(model):
        if isinstance(value, tf.random.Generator) or type(value).__name__ == "SeedGenerator":
            value = value.state
        # Keras's own layers keep nothing outside their weights that training changes.
        is_stock = isinstance(owner, keras.layers.Layer) and not (
            isinstance(owner, keras.Model) or attributes.is_users(type(owner))
        )
        if isinstance(value, attributes.VARIABLE_TYPES) and not is_stock and key not in _KERAS_OWN:
            if variable_key(value) not in tracked:
                found[path] = value
            tracked.add(variable_key(value))
    for path, optimizer in optimizers_by_path(model).items():
        if hasattr(rate := rate_of(optimizer), "assign"):
            found[rate_path(path)] = rate
        if IS_KERAS_2 and getattr(optimizer, "dynamic", False):
            found[f"{path}.loss_scale"] = optimizer._loss_scale.current_loss_scale
            found[f"{path}.dynamic_counter"] = optimizer.dynamic_counter
    return found


def _numbers_of(model: Any) -> dict[str, attributes.Held]:
    """Python's numbers only count along in a step that is not traced."""
    if not model.run_eagerly:
        return {}
    return {
        held.path: held
        for held in attributes.walk(model)
        if isinstance(held.value, int | float)
        and held.key not in _KERAS_OWN
        and (isinstance(held.owner, dict | list) or attributes.is_users(type(held.owner)))
        and not isinstance(held.owner, tuple)
    }


def _set_number(held: attributes.Held, value: Any) -> None:
    if isinstance(held.owner, dict | list):
        held.owner[held.key] = value
    else:
        setattr(held.owner, held.key, value)


@contextmanager
def leaving_no_trace(model: Any) -> Iterator[None]:
    """For a step that is only taken to build things."""
    variables = [*replicas.weights_of(model), *replicas.seed_states(model)]
    variables += variables_of(model).values()
    variables += [v for optimizer in optimizers_of(model) for v in optimizer_variables(optimizer)]
    before = [(variable, variable.numpy()) for variable in variables]
    numbers = _numbers_of(model)
    try:
        yield
    finally:
        for variable, value in before:
            variable.assign(value)
        for path, held in _numbers_of(model).items():
            if path in numbers and numbers[path].value != held.value:
                _set_number(held, numbers[path].value)


class LooseState:
    """Saves and restores it for every rank, since a rank may keep its own. All ranks call this."""

    def __init__(self, model: Any) -> None:
        self._model = model
        # A number that the run never changes is a setting, and stays as the user gives it.
        self._settings = {path: held.value for path, held in _numbers_of(model).items()}

    def read(self) -> list[dict[str, Any]]:
        """On rank 0: its own values, and then what each other rank has differently."""
        own = {path: np.asarray(v.numpy()) for path, v in variables_of(self._model).items()}
        for path, held in _numbers_of(self._model).items():
            if self._settings.get(path) != held.value:
                self._settings.pop(path, None)
                own[path] = held.value
        digests = {path: zlib.crc32(pickle.dumps(value)) for path, value in own.items()}
        first = exchange.broadcast(digests)
        others = exchange.gather({p: v for p, v in own.items() if digests[p] != first.get(p)})
        return [own, *others[1:]]

    def restore(self, by_rank: list[dict[str, Any]] | None, kept: dict[str, Any]) -> list[str]:
        """Rank 0 passes what `read` gave, and values to use instead. Returns what did not fit."""
        first, *others = by_rank or [{}]
        paths, others, kept = exchange.broadcast((list(first), others, kept))
        saved = {path: exchange.broadcast(first.get(path)) for path in paths}
        if worker().rank and len(others) + 1 == worker().size:
            saved |= others[worker().rank - 1]
        for path, held in _numbers_of(self._model).items():
            if path in saved:
                _set_number(held, saved.pop(path))
                self._settings.pop(path, None)
        variables = variables_of(self._model)
        arrays = {path: value for path, value in saved.items() if isinstance(value, np.ndarray)}
        values = paired(arrays, variables)
        lost = [] if len(values) == len(arrays) else [p for p in arrays if p not in values]
        for path, value in (values | kept).items():
            if path not in variables:
                continue
            variable = variables[path]
            if tf.TensorShape(variable.shape).is_compatible_with(np.shape(value)):
                variable.assign(np.asarray(value, tf.as_dtype(variable.dtype).as_numpy_dtype))
            else:
                lost.append(path)
        return [path for path in lost if not path.endswith(rate_path(""))]
