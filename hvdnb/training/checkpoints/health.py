"""Whether a fit has gone NaN or infinite, in memory or in a checkpoint."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdnb.internals.keras import all_layers
from hvdnb.training.checkpoints import files
from hvdnb.training.gradients.optimizers import optimizer_variables, optimizers_of
from hvdnb.training.model_state.replicas import weights_of


def is_finite(variable: Any) -> bool:
    value = tf.convert_to_tensor(variable)
    return not value.dtype.is_floating or bool(tf.reduce_all(tf.math.is_finite(value)))


def _has_nan(variable: Any) -> bool:
    value = tf.convert_to_tensor(variable)
    return value.dtype.is_floating and bool(tf.reduce_any(tf.math.is_nan(value)))


def _loss_names(names: list[str]) -> list[str]:
    if "loss" in names:
        return ["loss"]
    return [name for name in names if "loss" in name and not name.startswith("val_")]


def _last_loss_is_finite(history: dict[str, list[Any]]) -> bool:
    return all(np.isfinite(history[name][-1:]).all() for name in _loss_names(list(history)))


class Health:
    """Judges one rank's model. Gradients that a loss scale has thrown away do not count."""

    def __init__(self, model: Any) -> None:
        self._model = model
        # A constant, such as a mask, may be infinite on purpose.
        self._once_finite = {id(w) for w in weights_of(model) if not w.trainable and is_finite(w)}

    def has_finite_weights(self) -> bool:
        watched = self._once_finite | {
            id(weight)
            for layer in all_layers(self._model)
            if isinstance(layer, keras.layers.BatchNormalization)
            for weight in layer.weights
        }
        return all(is_finite(w) for w in weights_of(self._model) if w.trainable or id(w) in watched)

    def what_is_nan(self, history: dict[str, list[Any]]) -> str | None:
        """A bad loss counts until a whole epoch has had a good one."""
        metrics = self._model.metrics
        losses = _loss_names([metric.name for metric in metrics])
        sums = [v for metric in metrics if metric.name in losses for v in metric.variables]
        if not (_last_loss_is_finite(history) and all(map(is_finite, sums))):
            return "the loss"
        if not self.has_finite_weights():
            return "a weight"
        for optimizer in optimizers_of(self._model):
            if any(map(_has_nan, optimizer_variables(optimizer))):
                return "the optimizer's state"
        return None


def is_nan_checkpoint(path: Path, saved: dict[str, Any], model: Any) -> bool:
    """One with a "run" was judged before it was written."""
    if "run" in saved:
        return False
    if not _last_loss_is_finite(saved["fit"]["history"]):
        return True
    weights = weights_of(model)
    may_be_infinite = not weights or not all(is_finite(w) for w in weights if not w.trainable)
    for name, array in files.saved_arrays(path):
        # Metrics are in the file too, most of them as single numbers.
        if array.dtype.kind != "f" or array.ndim == 0 or "metrics" in name:
            continue
        if np.isnan(array).any() or (np.isinf(array).any() and not may_be_infinite):
            return True
    return False
