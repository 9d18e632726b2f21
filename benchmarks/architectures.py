"""The benchmarks' models, with random data for them. All give logits for integer labels."""

from typing import Any

import keras
import numpy as np
from keras import layers

from hvdnb.tools.bench import models
from hvdnb.tools.bench.workload import Workload

_WORDS, _LENGTH = 2000, 64
_USERS, _ITEMS = 20_000, 10_000


def _transformer() -> Any:
    words = keras.Input((_LENGTH,), dtype="int32")
    x = layers.Embedding(_WORDS, 128)(words)
    for _ in range(2):
        attended = layers.MultiHeadAttention(4, 32)(x, x, use_causal_mask=True)
        x = layers.LayerNormalization()(x + attended)
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "gelu")(x)))
    return keras.Model(words, layers.Dense(_WORDS)(x))


def _recommender() -> Any:
    ids = keras.Input((2,), dtype="int32")
    user, item = layers.Embedding(_USERS, 32)(ids[:, 0]), layers.Embedding(_ITEMS, 32)(ids[:, 1])
    x = layers.Concatenate()([user, item, user * item])
    return keras.Model(ids, layers.Dense(5)(layers.Dense(64, "relu")(layers.Dense(128, "relu")(x))))


def _lstm() -> Any:
    return keras.Sequential([keras.Input((50, 32)), layers.LSTM(128), layers.Dense(10)])


def _unet() -> Any:
    def block(x: Any, filters: int) -> Any:
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        return x

    x = image = keras.Input((128, 128, 3))
    skips = []
    for filters in (16, 32, 64):
        skips.append(block(x, filters))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 128)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = block(layers.Concatenate()([x, skip]), skip.shape[-1])
    return keras.Model(image, layers.Conv2D(3, 1)(x))


def _mlp() -> Any:
    hidden = [layers.Dense(512, "relu") for _ in range(8)]
    return keras.Sequential([keras.Input((512,)), *hidden, layers.Dense(10)])


_OWN = {
    "transformer": _transformer,
    "recommender": _recommender,
    "lstm": _lstm,
    "unet": _unet,
    "mlp": _mlp,
}


def build(name: str) -> Any:
    keras.utils.set_random_seed(0)
    return _OWN[name]() if name in _OWN else models.build(Workload(name))


def random_data(model: Any, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    random, shape = np.random.default_rng(seed), (rows, *model.input_shape[1:])
    tables = [layer.input_dim for layer in model.layers if isinstance(layer, layers.Embedding)]
    x = random.integers(0, tables, shape, np.int32) if tables else random.random(shape, np.float32)
    *places, classes = model.output_shape[1:]
    return x, random.integers(0, classes, (rows, *places))
