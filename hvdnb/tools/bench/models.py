"""The benchmarks' models. Plain Keras, so that runs without hvdnb can use them too."""

from typing import Any

import keras
import numpy as np
from keras import layers

from hvdnb.tools.bench.workload import RESNET, Workload


def build(workload: Workload, classes: int | None = None) -> Any:
    """Its outputs are logits."""
    keras.utils.set_random_seed(0)
    shape, classes = workload.image_shape, classes or workload.classes
    if workload.model == RESNET:
        return keras.applications.ResNet50(
            weights=None, input_shape=shape, classes=classes, classifier_activation=None
        )
    return keras.Sequential([keras.Input(shape), *_body(workload.model), layers.Dense(classes)])


def _body(name: str) -> list[Any]:
    if name == "dense":
        return [layers.Flatten(), layers.Dense(256, activation="relu")]
    first = layers.Conv2D(32, 3, activation="relu")
    if name == "wide-conv":
        return [first, layers.Flatten(), layers.Dense(128, activation="relu")]
    second = layers.Conv2D(64, 3, activation="relu")
    return [first, layers.MaxPooling2D(), second, layers.MaxPooling2D(), layers.Flatten()]


def loss() -> Any:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def normalised(workload: Workload, image: Any) -> Any:
    """From pixels in 0..255 to what the model, and any published weights for it, expect."""
    if workload.model == RESNET:
        return keras.applications.resnet50.preprocess_input(image)
    return image / 255


def random_images(workload: Workload, rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    images = random.random((rows, *workload.image_shape), np.float32)
    return images, random.integers(0, workload.classes, rows)
