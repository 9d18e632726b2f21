"""Keras's arithmetic for SGD with momentum and for Adam, in fewer passes over the weights."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


def apply(optimizer: Any, gradients: Sequence[Any], weights: Sequence[Any], rate: Any) -> bool:
    """Does what `optimizer.update_step` does for each weight. If it cannot, it returns False."""
    variables = [weight if isinstance(weight, tf.Variable) else weight.value for weight in weights]
    if tf.distribute.has_strategy() or any(each.dtype != tf.float32 for each in variables):
        return False
    update_step = getattr(optimizer.update_step, "__func__", None)
    if update_step is keras.optimizers.SGD.update_step:
        if not isinstance(optimizer.momentum, float) or optimizer.momentum == 0:
            return False
        _sgd(optimizer, gradients, variables, rate)
        return True
    if update_step is keras.optimizers.Adam.update_step:
        settings = (optimizer.beta_1, optimizer.beta_2, optimizer.epsilon)
        if optimizer.amsgrad or not all(isinstance(each, float) for each in settings):
            return False
        _adam(optimizer, gradients, variables, rate)
        return True
    return False


def _sgd(optimizer: Any, gradients: Sequence[Any], variables: list[Any], rate: Any) -> None:
    """One kernel in place of four."""
    for gradient, variable in zip(gradients, variables, strict=True):
        if isinstance(gradient, tf.IndexedSlices):
            optimizer.update_step(gradient, variable, rate)
            continue
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=optimizer.momentums[optimizer._get_variable_index(variable)].value.handle,
            lr=_float32(rate),
            grad=_float32(gradient),
            momentum=optimizer.momentum,
            use_nesterov=optimizer.nesterov,
        )


def _adam(optimizer: Any, gradients: Sequence[Any], variables: list[Any], rate: Any) -> None:
    """Six kernels in place of twelve. TensorFlow's single one rounds `1 - beta_2` unlike Keras."""
    beta_1, beta_2, step = optimizer.beta_1, optimizer.beta_2, _float32(optimizer.iterations + 1)
    rate = _float32(rate) * tf.sqrt(1 - beta_2**step) / (1 - beta_1**step)
    for gradient, variable in zip(map(_float32, gradients), variables, strict=True):
        index = optimizer._get_variable_index(variable)
        mean, mean_square = optimizer._momentums[index].value, optimizer._velocities[index].value
        _move_towards(mean, gradient, 1 - beta_1)
        # For a sparse gradient, Keras squares each slice by itself, also two of one row.
        _move_towards(mean_square, keras.ops.square(gradient), 1 - beta_2)
        # This leaves: variable -= lr * grad / (sqrt(accum) + epsilon)
        tf.raw_ops.ResourceApplyAdagradV2(
            var=variable.handle,
            accum=mean_square.handle,
            lr=rate,
            epsilon=optimizer.epsilon,
            grad=mean,
            update_slots=False,
        )


def _move_towards(average: Any, target: Any, fraction: float) -> None:
    if isinstance(target, tf.IndexedSlices):
        excess = tf.tensor_scatter_nd_sub(average, target.indices[:, None], target.values)
    else:
        excess = average - target
    tf.raw_ops.ResourceApplyGradientDescent(var=average.handle, alpha=fraction, delta=excess)


def _float32(value: Any) -> Any:
    return keras.ops.cast(value, "float32")
