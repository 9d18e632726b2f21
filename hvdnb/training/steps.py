"""A model's `train_step`, distributed. Under XLA the collective stays uncompiled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdnb.engine.context import note
from hvdnb.training.data.arrays import batch_rows
from hvdnb.training.direct_calls import DirectCalls
from hvdnb.training.optimizers import IS_KERAS_2, apply_unreduced, reducer_of
from hvdnb.training.reduction import Reducer
from hvdnb.training.tracing import Step, within

StepFunction = Callable[..., Any]
_SIZES_TRACED = 6


def has_own_train_step(model: Any) -> bool:
    return getattr(model.train_step, "__func__", None) is not keras.Model.train_step


def _gradients_follow_loss(model: Any) -> bool:
    """Those of a float8 layer's scales do not."""
    overwritten = (getattr(weight, "overwrite_with_gradient", False) for weight in model.weights)
    return model.built and not any(overwritten)


def note_xla_off(reason: str) -> None:
    note(f"training runs without XLA, which has no kernels for Horovod: {reason}.")


def distributed_step(model: Any, reduce_all: bool) -> StepFunction:
    """Returns `step(data, share=None)`, to be called eagerly or inside a plain tf.function.

    With `reduce_all`, optimizers that the user did not distribute are reduced too.
    """
    train_step = model.train_step
    reducer = reducer_of(model.optimizer) or Reducer()
    is_keras_3_step = not (IS_KERAS_2 or has_own_train_step(model))

    def plain(data: Any, share: Any = None) -> Any:
        may_weigh_loss = is_keras_3_step and _gradients_follow_loss(model)
        with within(Step(share, reducer if reduce_all else None, may_weigh_loss=may_weigh_loss)):
            return train_step(data)

    if not model.jit_compile or model.run_eagerly:
        return plain
    if not is_keras_3_step:
        note_xla_off("this is Keras 2" if IS_KERAS_2 else "the model has its own train_step")
        return plain
    return _split_for_xla(model, train_step, reducer, plain)


def _split_for_xla(
    model: Any, train_step: StepFunction, reducer: Reducer, plain: StepFunction
) -> StepFunction:
    variables: list[Any] = []

    @tf.function(jit_compile=True, autograph=False)
    def compute(data: Any, share: Any) -> tuple[Any, list[Any]]:
        deferred: list[Any] = []
        with within(Step(share, reducer, deferred)):
            logs = train_step(data)
        gradients, variables[:] = deferred[0] if deferred else ([], [])
        return logs, gradients

    @tf.function(jit_compile=True, autograph=False)
    def apply(gradients: list[Any]) -> None:
        apply_unreduced(model.optimizer, gradients, variables)

    @tf.autograph.experimental.do_not_convert
    def split(data: Any, share: Any = None) -> Any:
        operations = compute.get_concrete_function(data, share).graph.get_operations()
        if any(operation.type.startswith("Horovod") for operation in operations):
            note_xla_off("the model's layers or loss need a collective")
            return plain(data, share)
        logs, gradients = compute(data, share)
        if gradients:
            with within(Step(share)):
                reducer.update(gradients, variables, apply)
        return logs

    return split


def cached(model: Any, kind: str, make: Callable[[], StepFunction]) -> StepFunction:
    """A traced function that lasts until the model is compiled again, as Keras's own do."""
    cache = vars(model).setdefault("_hvdnb_functions", _Cache())
    compilation = (getattr(model, "_compile_config", None), getattr(model, "optimizer", None))
    settings = (model.jit_compile, model.run_eagerly)
    known, known_settings, function = cache.entries.get(kind, ((0, 0), None, None))
    if known_settings != settings or any(
        a is not b for a, b in zip(known, compilation, strict=True)
    ):
        function = make()
        cache.entries[kind] = compilation, settings, function
    return function


class _Cache:
    """Not a dict, which Keras would search for things to track and save."""

    def __init__(self) -> None:
        self.entries: dict[str, Any] = {}


def traced(model: Any, function: StepFunction, jit: bool = False) -> StepFunction:
    """Traces each batch size apart, of which there are few. Where the size is left open, Keras
    counts an output's own loss once per batch instead of once per row."""
    if model.run_eagerly:
        return function
    by_rows: dict[int | None, StepFunction] = {}

    def call(batch: Any, *more: Any) -> Any:
        rows: int | None = batch_rows(batch)
        if rows not in by_rows:
            rows = rows if len(by_rows) < _SIZES_TRACED else None
        if rows not in by_rows:
            # A partial of its own keeps TensorFlow from warning of these traces as repeats.
            graph = tf.function(partial(function), jit_compile=jit, reduce_retracing=True)
            by_rows[rows] = DirectCalls(graph)
        return by_rows[rows](batch, *more)

    return call
