"""Makes values that depend on a whole batch those of the global batch: the moments of
synchronised batch normalisation, the divisor of a loss, and a mean that is taken once a batch."""

import threading
from collections.abc import Callable
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from hvdnb.internals.keras import KERAS
from hvdnb.training.gradients.optimizers import IS_KERAS_2
from hvdnb.training.step.tracing import (
    collective,
    current_share,
    current_step,
    current_trial,
    on_the_wire,
    ranks_in_step,
    replace_method,
    sum_over_ranks,
    within,
)


def SyncBatchNormalization(fused: bool = False, **options: Any) -> Any:
    """Keras's own layer with `synchronized=True`, which loads without Horovod."""
    return keras.layers.BatchNormalization(synchronized=True, **options)


def _differentiable_sum(tensor: Any) -> Any:
    step, share = current_step(), current_share()
    weight = tf.cast(1.0 if share is None else share, tensor.dtype)

    @tf.custom_gradient
    def total(value: Any) -> tuple[Any, Callable[[Any], Any]]:
        # Each rank's gradients are weighted by its share. If later, this undoes that in advance.
        def backward(upstream: Any) -> Any:
            with within(step):
                if step and step.is_weighted:
                    return sum_over_ranks(upstream)
                return tf.math.divide_no_nan(sum_over_ranks(upstream * weight), weight)

        return sum_over_ranks(value), backward

    return total(tensor)


@tf.autograph.experimental.do_not_convert
def rows_of_all_ranks(tensor: Any) -> Any:
    step, tensor = current_step(), tf.convert_to_tensor(tensor)
    if step is None or not step.is_on_all_ranks or ranks_in_step() == 1:
        return tensor
    if step.share is not None:  # A rank that has run out steps on spare rows.
        tensor = tensor[: tf.shape(tensor)[0] * tf.cast(step.share > 0, tf.int32)]
    if not tensor.dtype.is_floating:
        return collective(hvd.allgather, tensor)
    # As a sum of padded parts, since Horovod's allgather would average the gradients.
    rows = collective(hvd.allgather, tf.shape(tensor)[:1])
    around = [tf.reduce_sum(rows[: hvd.rank()]), tf.reduce_sum(rows[hvd.rank() + 1 :])]
    wire = on_the_wire(tensor)
    padded = tf.pad(wire, [around, *[[0, 0]] * (tensor.shape.rank - 1)])
    whole = tf.cast(_differentiable_sum(padded), tensor.dtype)
    return tf.ensure_shape(whole, [None, *tensor.shape[1:]])


def _global_moments(inputs: Any, axes: list[int], mask: Any) -> tuple[Any, Any]:
    counted = tf.ones_like(inputs)
    if mask is not None:
        counted *= tf.cast(mask, inputs.dtype)[..., None]
    if (share := current_share()) is not None:
        counted *= tf.cast(share > 0, inputs.dtype)
    sums = [tf.reduce_sum(term, axes, keepdims=True) for term in (counted, counted * inputs)]
    count, total = tf.unstack(_differentiable_sum(tf.stack(sums)))
    mean = tf.math.divide_no_nan(total, count)
    # A second pass, since E[x²] - E[x]² cancels badly in float32.
    squares = tf.reduce_sum(counted * tf.square(inputs - mean), axes, keepdims=True)
    return mean, tf.math.divide_no_nan(_differentiable_sum(squares), count)


def _hook_moments(original: Callable[..., Any]) -> Callable[..., Any]:
    def moments(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if (trial := current_trial()) and trial.is_neutral:
            known = (self.moving_mean, self.moving_variance)
            return tuple(tf.cast(tf.convert_to_tensor(value), inputs.dtype) for value in known)
        if not self.synchronized or ranks_in_step() == 1 or tf.distribute.has_strategy():
            return original(self, inputs, *args, **kwargs)
        if IS_KERAS_2:
            axes, mask, keep = args[0], kwargs.get("mask"), kwargs.get("keep_dims")
        else:
            axes, mask, keep = self._reduction_axes, args[0], False
        found = _global_moments(inputs, list(axes), mask)
        return found if keep else tuple(tf.squeeze(moment, list(axes)) for moment in found)

    return moments


# "compiled" while the model's compiled losses are evaluated, but not inside one of them.
_losses = threading.local()


def _marking(original: Callable[..., Any], mark: bool) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        previous, _losses.compiled = getattr(_losses, "compiled", False), mark
        try:
            return original(*args, **kwargs)
        finally:
            _losses.compiled = previous

    return call


def ignored_class(loss: Any) -> int | None:
    return getattr(loss, "_fn_kwargs", {}).get("ignore_class")


def _divisor(loss: Any, y_true: Any, y_pred: Any, sample_weight: Any) -> Any:
    """What the loss divides by, if that is not in proportion to the rows."""
    mask = getattr(y_pred, "_keras_mask", None)
    if (ignored := ignored_class(loss)) is not None:
        counted = tf.reshape(tf.cast(y_true, tf.int64) != ignored, tf.shape(y_pred)[:-1])
        mask = counted if mask is None else counted & mask
    if loss.reduction == "mean_with_sample_weight" and sample_weight is not None:
        weights = tf.cast(sample_weight, tf.float32)
        if mask is None:
            return tf.reduce_sum(weights)
        while weights.shape.rank < mask.shape.rank:
            weights = weights[..., None]
        return tf.reduce_sum(weights * tf.cast(mask, tf.float32))
    return None if mask is None else tf.reduce_sum(tf.cast(mask, tf.float32))


def _hook_loss(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        value = _marking(original, False)(self, y_true, y_pred, sample_weight)
        step, share = current_step(), current_share()
        if share is None or ranks_in_step() == 1 or not getattr(_losses, "compiled", False):
            return value
        assert step
        # Ranks' losses are averaged by share. `part` is the weight that this one should get.
        if self.reduction in ("sum", "none", None):
            part = tf.constant(1.0)
        else:
            divisor = _divisor(self, y_true, y_pred, sample_weight)
            if divisor is None or not step.is_on_all_ranks:
                return value
            divisor *= tf.cast(share > 0, tf.float32)
            part = tf.math.divide_no_nan(divisor, sum_over_ranks(divisor))
        factor = tf.cast(tf.math.divide_no_nan(part, tf.cast(share, tf.float32)), value.dtype)
        if self.reduction in ("none", None):  # A tape sums these values, and the logs average them.
            return value + (factor - 1) * (value - tf.stop_gradient(value))
        return value * factor

    return call


def _hook_mean(original: Callable[..., Any]) -> Callable[..., Any]:
    def update_state(self: Any, values: Any, sample_weight: Any = None) -> Any:
        share = current_share()
        is_number = isinstance(values, int | float) or getattr(values, "shape", None) == ()
        if share is not None and sample_weight is None and is_number:
            sample_weight = tf.cast(share, self.dtype)  # All ranks together count it once.
        return original(self, values, sample_weight)

    return update_state


def install() -> None:
    replace_method(KERAS, keras.metrics.Mean, "update_state", _hook_mean)
    # Keras has no public hook for either; the tests compare with one process on each version.
    replace_method(KERAS, keras.layers.BatchNormalization, "_moments", _hook_moments)
    if not IS_KERAS_2:
        from keras.src.trainers.compile_utils import CompileLoss

        replace_method(KERAS, CompileLoss, "__call__", lambda original: _marking(original, True))
        replace_method(KERAS, keras.losses.Loss, "__call__", _hook_loss)
