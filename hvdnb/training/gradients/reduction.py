"""Combines the ranks' gradients: the one implementation behind optimizers, tapes and fit."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import horovod.tensorflow as hvd
import tensorflow as tf

from hvdnb.errors import UsageError
from hvdnb.training.gradients import buckets
from hvdnb.training.step.tracing import (
    collective,
    current_share,
    current_step,
    on_the_wire,
    ranks_in_step,
)
from hvdnb.worker.context import worker

# Fewer rows of data may hold the same range of ids on all ranks by chance.
_FEWEST_POSITIONS = 4
_sparsely_updated: WeakValueDictionary[int, Any] = WeakValueDictionary()


def variable_key(variable: Any) -> int:
    """The same for a Keras 3 variable and the TensorFlow variable that it wraps."""
    value = getattr(variable, "value", None)
    return id(value if isinstance(value, tf.Variable) else variable)


def has_had_sparse_gradient(variable: Any) -> bool:
    return variable_key(variable) in _sparsely_updated


def _scaled(gradient: Any, factor: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = _scaled(gradient.values, factor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    if isinstance(factor, float) and factor == 1:
        return gradient
    return gradient * tf.cast(factor, gradient.dtype)


@dataclass(eq=False)
class Reducer:
    """The fields are the arguments of Horovod's DistributedOptimizer."""

    device_dense: str = ""
    device_sparse: str = ""
    compression: Any = hvd.Compression.none
    sparse_as_dense: bool = False
    gradient_predivide_factor: float = 1.0
    op: int = hvd.Average
    backward_passes_per_step: int = 1
    average_aggregated_gradients: bool = False
    groups: int | list[list[Any]] | None = None
    process_set: Any = hvd.global_process_set
    scale_local_gradients: bool = True
    local_variables: dict[int, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.op != hvd.Average and self.gradient_predivide_factor != 1:
            raise UsageError("gradient_predivide_factor works only with op=hvd.Average.")
        if not (isinstance(self.groups, list | None) or self.groups >= 0):
            raise UsageError("groups is a number of groups, or a list of lists of variables.")
        if self.backward_passes_per_step < 1:
            raise UsageError("backward_passes_per_step must be 1 or more.")
        self._sums: dict[int, tf.Variable] = {}
        self._passes: tf.Variable | None = None

    def keep_local(self, variables: Iterable[Any]) -> None:
        self.local_variables |= {variable_key(variable): variable for variable in variables}

    def shared_by_all(self, variables: Iterable[Any]) -> list[Any]:
        """Those for which every rank gets the same gradient."""
        ranks = self.process_set.ranks
        if self.process_set.process_set_id != 0 and len(ranks or ()) < worker().size:
            return []
        return [each for each in variables if variable_key(each) not in self.local_variables]

    def forget_passes(self) -> None:
        """After a broken-off fit, the ranks may have counted different numbers of passes."""
        for variable in [*self._sums.values(), self._passes] if self._sums else []:
            variable.assign(tf.zeros_like(variable))  # type: ignore[union-attr]

    def update(
        self, gradients: Sequence[Any], variables: Sequence[Any], apply: Callable[[list], Any]
    ) -> None:
        """Calls `apply` with the combined gradients, once in `backward_passes_per_step` calls."""
        if self.backward_passes_per_step == 1:
            after(self.reduce(gradients, variables), apply)
            return
        sums = [
            None if gradient is None else self._accumulate(self.weighted(gradient), variable)
            for gradient, variable in zip(gradients, variables, strict=True)
        ]
        assert self._passes is not None

        def finish() -> None:
            factor = 1 / self.backward_passes_per_step if self.average_aggregated_gradients else 1.0
            totals = [None if s is None else _scaled(s.read_value(), factor) for s in sums]
            after(self._combine(totals, variables), apply)
            self.forget_passes()

        tf.cond(self._passes.assign_add(1) >= self.backward_passes_per_step, finish, lambda: None)

    def reduce(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        step = current_step()
        known = [step.combined.get(variable_key(v)) if step else None for v in variables]
        pending = [_still_to_combine(g, k) for g, k in zip(gradients, known, strict=True)]
        totals = self._combine([g if g is None else self.weighted(g) for g in pending], variables)
        return [
            _put_back(gradient, part, total)
            for gradient, part, total in zip(gradients, pending, totals, strict=True)
        ]

    @property
    def compresses(self) -> bool:
        return self.compression is not hvd.Compression.none

    @property
    def only_averages(self) -> bool:
        """Whether it gives the gradients of one process, at each step."""
        is_plain = self.op == hvd.Average and not self.local_variables
        return is_plain and self.backward_passes_per_step == 1

    @property
    def _size(self) -> int:
        if self.process_set.process_set_id is None:
            raise UsageError("This process set is not registered. Use hvd.add_process_set.")
        is_alone = ranks_in_step() == 1 or not self.process_set.included()
        return 1 if is_alone else len(self.process_set.ranks)

    @property
    def _factor_after(self) -> float:
        """Averaging takes one pass, before the sum, unless small values could underflow."""
        plain = not self.compresses and self.gradient_predivide_factor == 1
        if plain or self.op != hvd.Average:
            return 1.0
        return self.gradient_predivide_factor / self._size

    def weighted(self, gradient: Any) -> Any:
        """Also for a loss, whose gradients then need no more weighting."""
        if (step := current_step()) and step.is_weighted:
            return gradient
        share = current_share()
        if share is None:
            share = 1 / self._size
        factor = share if self.op == hvd.Average else share * self._size
        return _scaled(gradient, factor / self._factor_after)

    def _accumulate(self, gradient: Any, variable: Any) -> tf.Variable:
        key = variable_key(variable)
        with tf.init_scope():
            if key not in self._sums:
                self._sums[key] = tf.Variable(tf.zeros(variable.shape, gradient.dtype), False)
            if self._passes is None:
                self._passes = tf.Variable(0, trainable=False, dtype=tf.int64)
        self._sums[key].assign_add(tf.convert_to_tensor(gradient))
        return self._sums[key]

    def _combine(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        combined = list(gradients)
        factors = [self._factor_after] * len(combined)
        dense = []
        for index, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            if gradient is None or self._size == 1:
                continue
            if variable_key(variable) in self.local_variables:
                factors[index] *= self._size if self.op == hvd.Average else 1
                factors[index] /= self._size if self.scale_local_gradients else 1
            elif isinstance(gradient, tf.IndexedSlices) and not self.sparse_as_dense:
                # Sent earlier on one host, they would only take the core from the backward pass.
                first = [] if worker().sends_while_computing else _tensors_of(gradients)
                with tf.control_dependencies(first):
                    combined[index] = self._join_slices(gradient, variable)
            else:
                combined[index] = tf.convert_to_tensor(gradient)
                dense.append(index)
        for group in self._grouped(dense, combined, variables):
            for index, total in zip(group, self._sum([combined[i] for i in group]), strict=True):
                combined[index] = total
        return [g if g is None else _scaled(g, f) for g, f in zip(combined, factors, strict=True)]

    def _grouped(
        self, indices: list[int], gradients: Sequence[Any], variables: Sequence[Any]
    ) -> list[list[int]]:
        """Where sending takes the cores that compute, more than one group per type only costs."""
        if self.groups in (None, 0) and worker().sends_while_computing:
            in_order = buckets.of(indices, gradients, variables)
            buckets.compute_in_order([[gradients[index] for index in each] for each in in_order])
            return in_order
        listed = self.groups if isinstance(self.groups, list) else []
        numbers = {variable_key(v): number for number, group in enumerate(listed) for v in group}
        count = self.groups if isinstance(self.groups, int) else 0
        groups = defaultdict(list)
        for position, index in enumerate(indices):
            number = numbers.get(variable_key(variables[index]), -1)
            groups[number, position * count // len(indices), gradients[index].dtype].append(index)
        return list(groups.values())

    def _sum(self, tensors: list[Any]) -> list[Any]:
        dtype = tensors[0].dtype
        totals = collective(
            hvd.grouped_allreduce,
            [on_the_wire(tensor) for tensor in tensors],
            op=hvd.Sum if self.op == hvd.Average else self.op,
            device_dense=self.device_dense,
            compression=self.compression,
            process_set=self.process_set,
        )
        return [tf.cast(total, dtype) for total in totals]

    def _join_slices(self, slices: Any, variable: Any) -> Any:
        if self.op not in (hvd.Average, hvd.Sum):
            raise UsageError("Sparse gradients can only be summed. Pass sparse_as_dense=True.")
        _sparsely_updated[variable_key(variable)] = variable
        with tf.device(self.device_sparse):
            values, indices = (
                collective(hvd.allgather, tensor, process_set=self.process_set)
                for tensor in (slices.values, slices.indices)
            )
        if _is_kernel(variable):
            # Of a product with a sparse input, one process has one slice for each column in use.
            indices, places = tf.unique(indices)
            values = tf.math.unsorted_segment_sum(values, places, tf.size(indices))
        else:
            values, indices = _with_positions_summed(values, indices, self._size)
        return tf.IndexedSlices(values, indices, slices.dense_shape)


def _is_kernel(variable: Any) -> bool:
    return bool(re.search(r"(^|/)kernel(:0)?$", getattr(variable, "name", "")))


def _with_positions_summed(values: Any, indices: Any, ranks: int) -> tuple[Any, Any]:
    """A position embedding looks up one range for the whole batch, so one process has one slice
    for each position. That matters, as Keras's optimizers square each slice by itself."""
    total = tf.size(indices, indices.dtype)
    length = total // ranks
    places = tf.range(total) % tf.maximum(length, 1)
    is_one_range = tf.reduce_all(indices - indices[:1] == places) & (total == length * ranks)
    return tf.cond(
        is_one_range & (length >= _FEWEST_POSITIONS),
        lambda: (tf.math.unsorted_segment_sum(values, places, length), indices[:length]),
        lambda: (values, indices),
    )


def _still_to_combine(gradient: Any, combined: Any) -> Any:
    """`combined` is what left the tape. What a step has made of it is averaged once more: that
    changes nothing, unless the step has mixed in something of this rank's own."""
    if gradient is combined:
        return None
    if isinstance(gradient, tf.IndexedSlices) and isinstance(combined, tf.IndexedSlices):
        return gradient.values if gradient.indices is combined.indices else gradient
    return gradient


def _put_back(gradient: Any, part: Any, total: Any) -> Any:
    if part is None:
        return gradient
    if part is gradient:
        return total
    return tf.IndexedSlices(total, gradient.indices, gradient.dense_shape)


def after(gradients: list[Any], apply: Callable[[list], Any]) -> Any:
    # If the reduction fails, not even the step counter may move.
    with tf.control_dependencies(_tensors_of(gradients)):
        return apply(gradients)


def _tensors_of(gradients: Sequence[Any]) -> list[Any]:
    return [getattr(g, "values", g) for g in gradients if g is not None]
