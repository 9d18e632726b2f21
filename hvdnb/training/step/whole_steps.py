"""Lets a rescue take back the part of a step that was done when a rank died.

An optimizer changes nothing until all gradients have arrived, so most steps need no help. Kept
here is what changes earlier: batch statistics, and all of a step that has several updates.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hvdnb.internals.keras import all_layers
from hvdnb.training.gradients.optimizers import optimizer_variables, optimizers_of
from hvdnb.training.model_state.replicas import weights_of
from hvdnb.worker.context import worker


class WholeSteps:
    """Call `begin` and `end` around each step of one fit."""

    def __init__(self, model: Any, is_sharded: bool = False) -> None:
        self._model, self._is_sharded = model, is_sharded
        self._is_wanted = worker().census is not None
        self._steps = 0
        self._variables: list[Any] = []
        # Of a step with one update: its step counter, which moves with that update.
        self._counter: Any = None
        self._values: list[Any] = []
        self._read: Callable[[], list[Any]] = list

    def begin(self) -> None:
        if self._steps < 2 and self._is_wanted:  # The first step may make more variables.
            self._steps += 1
            self._choose()
        if self._variables:
            self._values = self._read()
            worker().take_back_step = self._take_back

    def end(self) -> None:
        if self._values:
            worker().take_back_step, self._values = None, []

    def _choose(self) -> None:
        weights, optimizers = weights_of(self._model), optimizers_of(self._model)
        self._counter = None
        if self._is_sharded:
            chosen = weights
        elif len(optimizers) > 1:
            chosen = [*weights, *(v for each in optimizers for v in optimizer_variables(each))]
        else:
            frozen = [layer for layer in all_layers(self._model) if not layer.trainable]
            fixed = {id(weight) for layer in frozen for weight in weights_of(layer)}
            chosen = [w for w in weights if not w.trainable and id(w) not in fixed]
            if chosen and optimizers:
                self._counter = optimizers[0].iterations
                chosen.append(self._counter)
        values = (each if isinstance(each, tf.Variable) else each.value for each in chosen)
        variables = [value for value in values if isinstance(value, tf.Variable)]
        if list(map(id, variables)) != list(map(id, self._variables)):
            self._variables, self._read = variables, _reader(variables)
        if len(variables) < len(chosen):  # It is worked out from another, when accumulating.
            self._counter = None

    def _take_back(self) -> None:
        if self._counter is None or int(self._counter) == int(self._values[-1]):
            for variable, value in zip(self._variables, self._values, strict=True):
                variable.assign(value)


def _reader(variables: list[Any]) -> Callable[[], list[Any]]:
    """One call for all, since an eager read of each slows a short step down."""

    def read() -> list[Any]:
        # This copies nothing until a variable is written.
        return [variable.read_value() for variable in variables]

    return tf.function(read, autograph=False).get_concrete_function()
