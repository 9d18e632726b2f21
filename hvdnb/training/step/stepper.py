"""Takes one step on all ranks together, also on one that has run out of rows."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from hvdnb.errors import UsageError
from hvdnb.internals.keras import all_layers
from hvdnb.training.data import arrays
from hvdnb.training.data.arrays import Batch
from hvdnb.training.keras import metrics
from hvdnb.training.model_state.replicas import weights_of
from hvdnb.training.model_state.variable_snapshots import unchanged_variables
from hvdnb.training.step.steps import StepFunction
from hvdnb.worker import exchange


def any_batch(model: Any, own: Batch | None) -> Batch:
    """Builds the model, and returns a batch even on a rank that has none."""
    has_batch = exchange.gather(own is not None)
    if not any(has_batch):
        raise UsageError("The data has no rows. Pass at least one.")
    if not all(has_batch):
        borrowed = exchange.broadcast(own, has_batch.index(True))
        own = borrowed if own is None else own
    assert own is not None
    has_call = type(model).call is not keras.Model.call
    if has_call and not (model.built and weights_of(model)):
        with unchanged_variables():  # Such as a stateful layer's.
            model(arrays.to_tensors(own[0]))
    return own


class Stepper:
    """Calls `function(batch, share)`, and keeps what the combined logs need."""

    def __init__(
        self, model: Any, function: StepFunction, spare: Batch, needs_all_ranks: bool = True
    ) -> None:
        self._model, self._function = model, function
        self._spare, self._needs_all_ranks = spare, needs_all_ranks
        self._shares: dict[float, Any] = {}
        self.class_weight: dict[int, float] | None = None
        self.reset()

    def reset(self) -> None:
        self.logs: dict[str, Any] = {}
        # Of this rank, since the reset and in the last step.
        self.rows = self._last_rows = 0

    def take(self, batch: Batch | None, rows: int, everyones_rows: Sequence[int]) -> None:
        if batch is not None and rows:
            self.logs = self.run(batch, rows / sum(everyones_rows))
        elif self._needs_all_ranks:
            self._step_without_rows()
        self.rows += rows
        self._last_rows = rows

    def run(self, batch: Batch, share: float) -> dict[str, Any]:
        if self.class_weight:
            batch = arrays.with_class_weights(batch, self.class_weight)
        if share not in self._shares:
            self._shares[share] = tf.constant(share, tf.float64)
        return self._function(arrays.step_input(batch), self._shares[share])

    def combined_logs(self, carried: metrics.State | None = None) -> dict[str, Any]:
        return metrics.combined_logs(self._model, self.logs, self.rows, self._last_rows, carried)

    def _step_without_rows(self) -> None:
        """The collectives need this rank too. It steps on spare rows, which then leave no trace."""
        model = self._model
        # These follow from all ranks' rows, or from the weights alone.
        synchronised = {
            id(weight)
            for layer in all_layers(model)
            if getattr(layer, "synchronized", False)
            or isinstance(layer, keras.layers.SpectralNormalization)
            for weight in layer.weights
        }
        statistics = [w for w in model.non_trainable_weights if id(w) not in synchronised]
        before = [(v, v.numpy()) for v in [*statistics, *metrics.metric_variables(model)]]
        self.run(self._spare, 0.0)
        model.reset_metrics()
        for variable, value in before:
            variable.assign(value)
