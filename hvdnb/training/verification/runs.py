"""Runs a sample through the model's own step methods: on all ranks together, or on one alone."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from hvdnb.training.data import arrays
from hvdnb.training.data.arrays import Batch
from hvdnb.training.gradients.reduction import variable_key
from hvdnb.training.keras import metrics
from hvdnb.training.model_state import replicas
from hvdnb.training.step import steps
from hvdnb.training.step.stepper import Stepper
from hvdnb.training.step.tracing import Trial, during
from hvdnb.training.verification.isolation import Isolation, without_collectives
from hvdnb.training.verification.report import Part
from hvdnb.training.verification.samples import Sample, rows_of
from hvdnb.worker import exchange
from hvdnb.worker.context import worker

GRADIENTS, WEIGHTS, STATE, OUTPUTS = "gradients", "weights", "non-trainable weights", "outputs"
LABEL_END = "\t"
# For each quantity its arrays, by name. A metric has one, without a name.
Outcome = dict[str, dict[str, np.ndarray]]


def _numbers(value: Any) -> np.ndarray:
    if isinstance(value, tf.SparseTensor):
        value = tf.sparse.to_dense(tf.sparse.reorder(value))
    if isinstance(value, tf.RaggedTensor):
        value = value.flat_values
    array = np.asarray(tf.convert_to_tensor(value))
    if array.dtype == object:  # Text is equal or not.
        array = np.asarray(tf.strings.to_hash_bucket_fast(array, 2**20))
    return array.astype(np.float64 if array.dtype.itemsize > 4 else np.float32).ravel()


@dataclass
class TrialRunner:
    """Every run starts from the model as it stood, and leaves it so."""

    model: Any
    isolation: Isolation
    class_weight: dict[int, float] | None = None
    _gradients: dict[int, np.ndarray] = field(default_factory=dict)
    _variables: dict[int, Any] = field(default_factory=dict)

    def distributed(self, part: Part, sample: Sample) -> Outcome:
        """A collective."""
        own = [step[worker().rank] for step in sample.steps]
        with self.isolation.for_one_run(), during(self._trial(is_alone=False)):
            if part == Part.PREDICTION:
                everyone = exchange.gather([batch and self._predict(batch) for batch in own])
                return _outputs(
                    [out for step in zip(*everyone, strict=True) for out in step if out]
                )
            before = self._start()
            stepper = self._stepper(part, next(filter(None, own), sample.one_by_one()[0]))
            for batch, step in zip(own, sample.steps, strict=True):
                stepper.take(batch, arrays.batch_rows(batch), rows_of(step))
            if part == Part.TRAINING:
                replicas.average_statistics(self.model, stepper.rows > 0)
            return self._outcome(part, stepper.combined_logs(), before)

    def alone(
        self, part: Part, batches: list[Batch], jitter: float = 0.0, is_neutral: bool = True
    ) -> Outcome:
        """`jitter` moves each weight by that fraction of itself, up or down."""
        trial = self._trial(is_alone=True, is_neutral=is_neutral)
        with self.isolation.for_one_run(), during(trial), without_collectives():
            if jitter:
                self._shake(jitter)
            if part == Part.PREDICTION:
                return _outputs([self._predict(batch) for batch in batches])
            before, stepper = self._start(), self._stepper(part, batches[0])
            logs = metrics.plain([stepper.run(batch, 1.0) for batch in batches][-1])
            results = metrics.plain(self.model.get_metrics_result())
            return self._outcome(part, results if results.keys() == logs.keys() else logs, before)

    def _trial(self, is_alone: bool, is_neutral: bool = True) -> Trial:
        return Trial(is_alone, is_neutral, self.isolation.watch, self._add_gradients)

    def _stepper(self, part: Part, spare: Batch) -> Stepper:
        model = self.model
        if part == Part.EVALUATION:
            step = steps.test_step(model, eager=True)
            return Stepper(model, step, spare, steps.may_need_all_ranks(model))
        stepper = Stepper(model, steps.distributed_step(model, True, eager=True), spare)
        stepper.class_weight = self.class_weight
        return stepper

    def _predict(self, batch: Batch) -> list[np.ndarray]:
        outputs = steps.predict_step(self.model)(arrays.step_input(batch[:1]))
        return [_numbers(output) for output in arrays.leaves_of(outputs)]

    def _start(self) -> dict[int, Any]:
        self.model.reset_metrics()
        self._gradients.clear()
        return {id(w): tf.convert_to_tensor(w) for w in replicas.weights_of(self.model)}

    def _add_gradients(self, gradients: list[Any], variables: list[Any]) -> None:
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is not None:
                key = variable_key(variable)
                self._variables[key] = variable
                self._gradients[key] = self._gradients.get(key, 0) + _numbers(gradient)

    def _shake(self, jitter: float) -> None:
        signs = np.random.default_rng(0)
        for weight in replicas.weights_of(self.model):
            if tf.as_dtype(weight.dtype).is_floating:
                up = signs.integers(0, 2, tuple(weight.shape), np.int8)
                factors = tf.cast(
                    np.float32(1 - jitter) + np.float32(2 * jitter) * up, weight.dtype
                )
                weight.assign(tf.convert_to_tensor(weight) * factors)

    def _outcome(self, part: Part, logs: dict[str, Any], before: dict[int, Any]) -> Outcome:
        outcome: Outcome = defaultdict(dict)
        for key, gradient in self._gradients.items():
            outcome[GRADIENTS][_label(self._variables[key], key)] = gradient
        for weight in replicas.weights_of(self.model) if part == Part.TRAINING else ():
            if id(weight) in before:
                change = _numbers(weight) - _numbers(before[id(weight)])
                outcome[WEIGHTS if weight.trainable else STATE][_label(weight, id(weight))] = change
        return dict(outcome) | {name: {"": _numbers(value)} for name, value in logs.items()}


def _label(variable: Any, key: int) -> str:
    """Names need not be unique."""
    return f"{replicas.name_of(variable)}{LABEL_END}{key}"


def _outputs(by_batch: list[list[np.ndarray]]) -> Outcome:
    joined = [np.concatenate(parts) for parts in zip(*by_batch, strict=True)]
    names = [f"output {index}" for index in range(len(joined))] if len(joined) > 1 else [""]
    return {OUTPUTS: dict(zip(names, joined, strict=True))}
