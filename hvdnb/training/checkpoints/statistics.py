"""Adapted statistics, which a Normalization layer copies from its weights into constants."""

from typing import Any

import keras
import numpy as np

from hvdnb.internals.keras import all_layers
from hvdnb.training.model_state import replicas
from hvdnb.training.step import steps
from hvdnb.worker import exchange


def _adapted(model: Any) -> list[Any]:
    layers = all_layers(model)
    return [
        each for each in layers if isinstance(each, keras.layers.Normalization) and each.weights
    ]


def read(model: Any) -> list[np.ndarray]:
    """The means and variances in use."""
    return [np.ravel(value) for layer in _adapted(model) for value in (layer.mean, layer.variance)]


def share(model: Any, before: list[np.ndarray]) -> None:
    """Puts rank 0's into use on every rank."""
    for layer in _adapted(model):
        replicas.broadcast_variables(layer.weights, 0)
        layer.finalize_state()
    if any(exchange.gather(not all(map(np.array_equal, before, read(model))))):
        steps.forget_traces(model)


def change(model: Any, given: list[np.ndarray]) -> str | None:
    """A sentence on the first that differs by more than rounding from what is in use."""
    for index, (old, new) in enumerate(zip(read(model), given, strict=False)):
        if not np.allclose(old, new, rtol=1e-4, atol=1e-6):
            was, now = (
                np.array2string(v, precision=4, threshold=4, edgeitems=2) for v in (old, new)
            )
            name = "variance" if index % 2 else "mean"
            return f"a Normalization layer's adapted {name} was {was} and is now {now}"
    return None
