"""Layers with LoRA. Keras saves their merged kernel and loads both factors as zeros, from which
they would never learn again. So a checkpoint holds their weights apart too."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hvdnb.internals.keras import all_layers


def _weights(model: Any) -> list[Any]:
    adapted = (layer for layer in all_layers(model) if vars(layer).get("lora_enabled"))
    return [weight for layer in adapted for weight in layer.weights]


def read(model: Any) -> list[np.ndarray]:
    return [np.asarray(weight.numpy()) for weight in _weights(model)]


@contextmanager
def restoring(model: Any, saved: list[np.ndarray]) -> Iterator[None]:
    """Around the loading of Keras's file."""
    weights = _weights(model)
    if [tuple(weight.shape) for weight in weights] == [array.shape for array in saved]:
        values = list(zip(weights, saved, strict=True))
    else:  # The merged kernel is all there is. The first factor keeps its random start.
        values = [(weight, weight.numpy()) for weight in weights if weight.name.endswith("_a")]
    yield
    for weight, value in values:
        weight.assign(value)
