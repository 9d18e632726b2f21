"""A model's steps, distributed and traced. Under XLA the collectives stay uncompiled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdnb.internals.keras import all_layers
from hvdnb.training.data.arrays import batch_rows
from hvdnb.training.gradients.optimizers import IS_KERAS_2, apply_unreduced, reducer_of, sharding_of
from hvdnb.training.gradients.reduction import Reducer
from hvdnb.training.step.batch_statistics import ignored_class
from hvdnb.training.step.direct_calls import DirectCalls
from hvdnb.training.step.tracing import Step, within
from hvdnb.training.step.xla import compiled_if_possible, note_xla_off, obstacle, uses_xla
from hvdnb.training.verification import suspects
from hvdnb.training.verification.report import Part
from hvdnb.worker.context import worker

StepFunction = Callable[..., Any]
_SIZES_TRACED = 6


def has_own_train_step(model: Any) -> bool:
    return getattr(model.train_step, "__func__", None) is not keras.Model.train_step


def _gradients_follow_loss(model: Any) -> bool:
    """Those of a float8 layer's scales do not."""
    overwritten = (getattr(weight, "overwrite_with_gradient", False) for weight in model.weights)
    return model.built and not any(overwritten)


def _undecorated(model: Any, name: str) -> StepFunction:
    """A tf.function of the user's would keep the trace of an earlier, undistributed call."""
    step = getattr(model, name)
    return getattr(step, "python_function", step)


def distributed_step(model: Any, reduce_all: bool, eager: bool = False) -> StepFunction:
    """Returns `step(data, share=None)`, to be called eagerly or inside a plain tf.function.

    With `reduce_all`, optimizers that the user did not distribute are reduced too.
    """
    train_step = _undecorated(model, "train_step")
    reducer = reducer_of(model.optimizer) or Reducer()
    is_keras_3_step = not (IS_KERAS_2 or has_own_train_step(model))
    # A custom step may clip or inspect its gradients, and has to see those of all ranks.
    reduces_early = reduce_all and has_own_train_step(model) and reducer.only_averages

    def plain(data: Any, share: Any = None) -> Any:
        may_weigh_loss = is_keras_3_step and _gradients_follow_loss(model)
        step = Step(share, reducer if reduce_all else None, model=model)
        step.may_weigh_loss, step.tape_reducer = may_weigh_loss, reducer if reduces_early else None
        with within(step):
            return train_step(data)

    if eager or not uses_xla(model):
        return plain
    if not is_keras_3_step:
        whose = "Keras 2's" if IS_KERAS_2 else "the model's own"
        note_xla_off(f"has no kernels for Horovod's part in {whose} train_step")
        return plain
    return _split_for_xla(model, train_step, reducer, plain)


def _split_for_xla(
    model: Any, train_step: StepFunction, reducer: Reducer, plain: StepFunction
) -> StepFunction:
    variables: list[Any] = []

    @tf.function(jit_compile=True, autograph=False)
    def compute(data: Any, share: Any) -> tuple[Any, list[Any]]:
        deferred: list[Any] = []
        with within(Step(share, reducer, deferred, model=model)):
            logs = train_step(data)
        gradients, variables[:] = deferred[0] if deferred else ([], [])
        return logs, gradients

    @tf.function(jit_compile=True, autograph=False)
    def apply(gradients: list[Any]) -> None:
        apply_unreduced(model.optimizer, gradients, variables)

    @tf.autograph.experimental.do_not_convert
    def split(data: Any, share: Any = None) -> Any:
        if reason := obstacle(compute, data, share):
            note_xla_off(reason)
            return plain(data, share)
        logs, gradients = compute(data, share)
        if gradients and sharding_of(model.optimizer):  # Its update holds collectives.
            with within(Step(share, reducer)):
                model.optimizer.apply(gradients, variables)
        elif gradients:
            with within(Step(share)):
                reducer.update(gradients, variables, apply)
        return logs

    return split


def may_need_all_ranks(model: Any) -> bool:
    """Whether a test step may hold a collective, for which a rank without rows is needed too."""
    for layer in all_layers(model):
        has_own_mask = not type(layer).compute_mask.__module__.startswith(("keras.", "tf_keras."))
        makes_mask = getattr(layer, "mask_zero", False) or isinstance(layer, keras.layers.Masking)
        if has_own_mask or makes_mask or getattr(layer, "synchronized", False):
            return True
    losses = tf.nest.flatten(getattr(model, "loss", None))
    if any(getattr(loss, "reduction", "") == "mean_with_sample_weight" for loss in losses):
        return True
    if any(ignored_class(loss) is not None for loss in losses):
        return True
    return bool(suspects.everywhere(model, Part.EVALUATION))


def test_step(model: Any, eager: bool = False) -> StepFunction:
    """Returns `step(data, share)`, like `distributed_step`."""
    own_step, is_on_all_ranks = _undecorated(model, "test_step"), may_need_all_ranks(model)

    def plain(data: Any, share: Any) -> Any:
        with within(Step(share, model=model, is_on_all_ranks=is_on_all_ranks)):
            return own_step(data)

    return compiled_if_possible(plain) if uses_xla(model) and not eager else plain


def predict_step(model: Any) -> StepFunction:
    own_step = _undecorated(model, "predict_step")

    def step(data: Any) -> Any:
        with within(Step(model=model, is_on_all_ranks=False)):
            return own_step(data)

    return compiled_if_possible(step) if uses_xla(model) else step


def cached(model: Any, kind: str, make: Callable[[], Any]) -> Any:
    """A value that lasts until the model is compiled again, as Keras's traced functions do."""
    cache = vars(model).setdefault("_hvdnb_functions", _Cache())
    compilation = (getattr(model, "_compile_config", None), getattr(model, "optimizer", None))
    settings = (model.jit_compile, model.run_eagerly, worker().rank, worker().size)
    known, known_settings, function = cache.entries.get(kind, ((0, 0), None, None))
    if known_settings != settings or any(
        a is not b for a, b in zip(known, compilation, strict=True)
    ):
        function = make()
        cache.entries[kind] = compilation, settings, function
    return function


def forget_traces(model: Any) -> None:
    """A trace holds the tables and constants that the layers had when it was made."""
    entries = vars(model).get("_hvdnb_functions", _Cache()).entries
    for kind in ("train", "test", "predict"):
        entries.pop(kind, None)
        vars(model)[f"{kind}_function"] = None


class _Cache:
    """Not a dict, which Keras would search for things to track and save."""

    def __init__(self) -> None:
        self.entries: dict[str, Any] = {}


def traced(model: Any, function: StepFunction) -> StepFunction:
    """Traces each batch size apart, of which there are few. Where the size is left open, Keras
    counts an output's own loss once per batch instead of once per row."""
    if model.run_eagerly:
        return function
    by_rows: dict[int | None, DirectCalls] = {}

    def call(batch: Any, *more: Any) -> Any:
        rows: int | None = batch_rows(batch)
        if rows not in by_rows:
            rows = rows if len(by_rows) < _SIZES_TRACED else None
        if rows not in by_rows:
            # A partial of its own keeps TensorFlow from warning of these traces as repeats.
            graph = tf.function(partial(function), reduce_retracing=True)
            by_rows[rows] = DirectCalls(graph)
        try:
            return by_rows[rows](batch, *more)
        except BaseException:
            if not by_rows[rows].has_run:  # Only a function's first trace may make variables.
                del by_rows[rows]
            raise

    return call
