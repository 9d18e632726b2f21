"""Gives a custom `train_step` the gradients of all ranks, as soon as it asks its tape for them.

Clipping them, or whatever else it does before the optimizer, is then what one process does.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from hvdnb.internals.tensorflow import TENSORFLOW
from hvdnb.training.gradients.reduction import variable_key
from hvdnb.training.step.tracing import Step, current_step, replace_method


@contextmanager
def own_gradients() -> Iterator[None]:
    """Inside the block, tapes give this rank's gradients."""
    step = current_step() or Step()
    reducer, step.tape_reducer = step.tape_reducer, None
    try:
        yield
    finally:
        step.tape_reducer = reducer


def _is_left_to_the_optimizer(step: Step, gradients: list[Any]) -> bool:
    """Gradients of single rows are meant to stay apart, and not every rank takes a branch."""
    is_in_branch = any(frame.f_code.co_name == "cond_v2" for frame in step.inner_frames())
    tensors = [gradient for gradient in gradients if isinstance(gradient, tf.Tensor)]
    return is_in_branch or step.is_inside_a_loop() or record.should_record_backprop(tensors)


def _hook_gradient(original: Callable[..., Any]) -> Callable[..., Any]:
    def gradient(self: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        step = current_step()
        if step is None or step.tape_reducer is None:
            return original(self, target, sources, *args, **kwargs)
        with own_gradients():  # Recomputed layers use a tape of their own in there.
            result = original(self, target, sources, *args, **kwargs)
        gradients, variables = tf.nest.flatten(result), tf.nest.flatten(sources)
        # A gradient of the inputs belongs to this rank's rows.
        weights = set(map(variable_key, step.model.weights))
        chosen = [index for index, v in enumerate(variables) if variable_key(v) in weights]
        if not chosen or _is_left_to_the_optimizer(step, gradients):
            return result
        totals = step.tape_reducer.reduce(
            [gradients[index] for index in chosen], [variables[index] for index in chosen]
        )
        for index, total in zip(chosen, totals, strict=True):
            gradients[index] = step.combined[variable_key(variables[index])] = total
        return tf.nest.pack_sequence_as(result, gradients)

    return gradient


def install() -> None:
    replace_method(TENSORFLOW, tf.GradientTape, "gradient", _hook_gradient)
