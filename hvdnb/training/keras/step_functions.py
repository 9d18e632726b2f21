"""The steps that Keras 3's own `fit`, `evaluate` and `predict` trace on a worker."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from hvdnb.internals.keras import KERAS
from hvdnb.training.gradients.optimizers import first_reducer
from hvdnb.training.step import xla
from hvdnb.training.step.direct_calls import DirectCalls
from hvdnb.training.step.steps import StepFunction, distributed_step

_NO_STRATEGY = tf.distribute.get_strategy()


@contextmanager
def _with_step(model: Any, name: str, step: StepFunction) -> Iterator[None]:
    """The step does its own compiling."""
    own, jit_compile = vars(model).get(name), model.jit_compile
    vars(model)[name], model.jit_compile = step, False
    try:
        yield
    finally:
        model.jit_compile = jit_compile
        if own is None:
            del vars(model)[name]
        else:
            vars(model)[name] = own


def _calling_directly(model: Any, step: StepFunction, keras_function: StepFunction) -> StepFunction:
    """Keras's own way from an iterator to a step takes half as long as a small model's step."""
    direct = DirectCalls(tf.function(step, reduce_retracing=True))

    def train_function(iterator: Any) -> Any:
        if model.steps_per_execution != 1 or not isinstance(iterator, tf.data.Iterator):
            return keras_function(iterator)
        batch = next(iterator)
        if all(isinstance(part, tf.Tensor) for part in tf.nest.flatten(batch)):
            return direct(batch)
        return keras_function([batch])

    return train_function


def _predicting_with(model: Any, step: StepFunction, keras_function: StepFunction) -> StepFunction:
    """Keras looks this step up whenever it traces, and the other two only once."""

    def predict_function(data: Any) -> Any:
        with _with_step(model, "predict_step", step):
            return keras_function(data)

    return predict_function


def _hooked(kind: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def make_function(model: Any, force: bool = False) -> Any:
        if getattr(model, f"{kind}_function") is not None and not force:
            return original(model, force)
        is_distributed = kind == "train" and first_reducer(model) is not None
        has_strategy = model.distribute_strategy is not _NO_STRATEGY
        if is_distributed:
            step = distributed_step(model, reduce_all=False)
        elif xla.uses_xla(model) and not has_strategy:
            step = xla.compiled_if_possible(getattr(model, f"{kind}_step"))
        else:
            return original(model, force)
        with _with_step(model, f"{kind}_step", step):
            original(model, force)
        if kind == "predict":
            model.predict_function = _predicting_with(model, step, model.predict_function)
        elif is_distributed and not model.run_eagerly:
            model.train_function = _calling_directly(model, step, model.train_function)
        return None

    return make_function


def install() -> None:
    for kind in ("train", "test", "predict"):
        name = f"make_{kind}_function"
        KERAS.patch(keras.Model, name, _hooked(kind, KERAS.original(keras.Model, name)))
