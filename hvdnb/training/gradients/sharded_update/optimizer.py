"""Makes a Keras optimizer update this rank's part of each weight, and fetch the other parts.

Only its `update_step` works on parts. Keras does weight decay and constraints on whole weights.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from hvdnb.errors import UsageError
from hvdnb.training.gradients import buckets
from hvdnb.training.gradients.optimizers import IS_SPLIT, unbuilt_copy
from hvdnb.training.gradients.reduction import Reducer, after, variable_key
from hvdnb.training.gradients.sharded_update import rows
from hvdnb.training.gradients.sharded_update.slots import Slot
from hvdnb.training.step.tracing import current_step, sum_over_ranks
from hvdnb.worker.context import note, worker

ELEMENT_WISE = (
    *("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW"),
    *("Ftrl", "Lion", "Nadam", "RMSprop", "SGD"),
)
# Keras uses these outside `update_step`.
_KEPT_WHOLE = ("_average", "_gradient_accumulator")


def is_element_wise(optimizer: Any) -> bool:
    methods = ("build", "update_step", "_backend_update_step", "_clip_gradients", "apply")
    return any(
        all(getattr(type(optimizer), name) is getattr(stock, name) for name in methods)
        for stock in (getattr(keras.optimizers, name) for name in ELEMENT_WISE)
    )


class _WeightPart:
    """Takes a weight's place in `update_step`. A variable would keep a second copy of the part."""

    def __init__(self, weight: Any) -> None:
        self.value = rows.own_part(weight, weight.shape)
        self.dtype, self.shape = self.value.dtype, self.value.shape
        self._unique_id = weight._unique_id  # Keras finds the weight's state by this.

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        return self.value

    def assign(self, value: Any) -> None:
        self.value = value

    def assign_add(self, change: Any) -> None:
        self.value += change

    def assign_sub(self, change: Any) -> None:
        self.value -= change

    def scatter_add(self, change: Any) -> None:
        self.value = tf.tensor_scatter_nd_add(self.value, change.indices[:, None], change.values)

    def scatter_sub(self, change: Any) -> None:
        self.value = tf.tensor_scatter_nd_sub(self.value, change.indices[:, None], change.values)


class ShardedOptimizer:
    """Between `attach` and `detach`, it stands in for some of the optimizer's methods."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.slots: list[Slot] = []
        for variable in optimizer.variables:
            self._add_slot(variable)
        # The weights whose gradients are parts already, during one update.
        self._scattered: set[int] = set()
        self._overrides = {
            "_hvdnb_sharded": self,
            "add_variable": self._add_variable,
            "update_step": self._update_step,
            "_clip_gradients": self._clip_gradients,
            "save_own_variables": self._save_own_variables,
            "load_own_variables": self._load_own_variables,
        }

    def attach(self) -> None:
        vars(self._optimizer).update(self._overrides)
        self.split()

    def detach(self) -> None:
        for name in self._overrides:
            vars(self._optimizer).pop(name, None)

    def start_afresh(self) -> None:
        """Makes the state whole and new, without the other ranks."""
        optimizer = self._optimizer
        for slot in self.slots:
            slot.reset()
        self.detach()
        fresh = unbuilt_copy(optimizer)
        fresh.build(optimizer._trainable_variables)
        for variable, first in zip(optimizer.variables, fresh.variables, strict=True):
            variable.assign(first)

    def split(self) -> None:
        for slot in self.slots:
            slot.split()

    @property
    def is_split(self) -> bool:
        return any(slot.is_split for slot in self.slots)

    def update(
        self, reducer: Reducer, gradients: list, weights: list, apply: Callable[[list], Any]
    ) -> None:
        """Like `reducer.update`, but a rank receives only its part of a gradient where it can."""
        if self._needs_whole_gradients(reducer, weights):
            reducer.update(gradients, weights, apply)
            return
        scattered = {
            index
            for index, (gradient, weight) in enumerate(zip(gradients, weights, strict=True))
            if isinstance(gradient, tf.Tensor) and rows.is_divided(weight.shape)
        }
        others = [None if index in scattered else g for index, g in enumerate(gradients)]
        combined = reducer.reduce(others, weights)
        weighted = {i: reducer.weighted(gradients[i]) for i in sorted(scattered, reverse=True)}
        if worker().sends_while_computing:
            buckets.compute_in_order([[gradient] for gradient in weighted.values()])
        for index, gradient in weighted.items():
            combined[index] = rows.own_part_of_sum(gradient, weights[index].shape)
        self._scattered = {variable_key(weights[index]) for index in scattered}
        try:
            after(self._clipped(combined, scattered) if scattered else combined, apply)
        finally:
            self._scattered = set()

    def _needs_whole_gradients(self, reducer: Reducer, weights: list) -> bool:
        optimizer, step = self._optimizer, current_step()
        return bool(
            not reducer.only_averages
            or reducer.compresses
            or reducer.gradient_predivide_factor != 1
            or (step and step.combined)
            or optimizer.gradient_accumulation_steps
            or optimizer.loss_scale_factor
            or any(getattr(weight, "overwrite_with_gradient", False) for weight in weights)
        )

    def _clipped(self, gradients: list, scattered: set[int]) -> list:
        """As Keras clips, with each norm taken over all ranks' parts."""
        optimizer = self._optimizer
        limit = optimizer.clipnorm or optimizer.global_clipnorm
        if not limit or limit < 0:
            return self._original("_clip_gradients", gradients)
        squares = {
            index: tf.cast(keras.ops.sum(keras.ops.square(gradient)), tf.float64)
            for index, gradient in enumerate(gradients)
            if gradient is not None
        }
        order = sorted(scattered)
        totals = sum_over_ranks(tf.stack([squares[index] for index in order]))
        squares.update(zip(order, tf.unstack(totals, len(order)), strict=True))
        global_norm = tf.sqrt(tf.add_n(list(squares.values())))
        clipped = list(gradients)
        for index, square in squares.items():
            gradient = gradients[index]
            if optimizer.clipnorm and index not in scattered:
                clipped[index] = optimizer._clip_by_norm(gradient)
                continue
            norm = tf.sqrt(square) if optimizer.clipnorm else global_norm
            factor = tf.cast(limit / tf.maximum(norm, limit), gradient.dtype)
            clipped[index] = gradient * factor
        return clipped

    def _original(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self._optimizer), name)(self._optimizer, *args, **kwargs)

    def _add_slot(self, variable: Any) -> None:
        if rows.is_divided(variable.shape) and not variable.name.endswith(_KEPT_WHOLE):
            self.slots.append(Slot(variable))

    def _add_variable(self, *args: Any, **kwargs: Any) -> Any:
        """Splits each at once, so that a new optimizer never holds all of its state."""
        with tf.init_scope():
            variable = self._original("add_variable", *args, **kwargs)
            self._add_slot(variable)
            self.split()
        return variable

    def _clip_gradients(self, gradients: list) -> list:
        return gradients if self._scattered else self._original("_clip_gradients", gradients)

    @tf.autograph.experimental.do_not_convert
    def _update_step(self, gradient: Any, weight: Any, learning_rate: Any) -> None:
        if not rows.is_divided(weight.shape):
            self._original("update_step", gradient, weight, learning_rate)
            return
        if current_step() is None:
            raise UsageError(IS_SPLIT)
        if variable_key(weight) not in self._scattered:
            gradient = rows.own_part(gradient, weight.shape)
        part = _WeightPart(weight)
        self._original("update_step", gradient, part, learning_rate)
        weight.assign(rows.joined(part.value, weight.shape))

    def _save_own_variables(self, store: Any) -> None:
        if not self.is_split:
            self._original("save_own_variables", store)
            return
        note(
            "this file has the weights, but not the optimizer's state, which is split among the "
            "ranks. To save that too, use checkpoint=DIR or a ModelCheckpoint that saves after "
            "each epoch, or save after the fit."
        )

    def _load_own_variables(self, store: Any) -> None:
        if not store.keys():  # Saved while it was split.
            return
        was_split = self.is_split
        if len(store.keys()) == len(self._optimizer.variables):
            for slot in self.slots:
                slot.reset()
        self._original("load_own_variables", store)
        if was_split:
            self.split()
