"""Classifies raw text, with a vocabulary inside the model and a warm-up schedule."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

WORDS = ["good", "bad", "film", "plot", "dull", "fine", "cast", "the", "a", "très"]


def sentences():
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS, random.integers(1, 7))) for _ in range(22)]


def data(batch):
    labels = [float("good" in sentence) for sentence in sentences()]
    return {"x": tf.data.Dataset.from_tensor_slices((sentences(), labels)).batch(batch)}


class Positions(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.words, self.places = layers.Embedding(16, 8), layers.Embedding(6, 8)

    def call(self, tokens):
        return self.words(tokens) + self.places(ops.arange(6))

    def compute_mask(self, tokens, mask=None):
        return ops.not_equal(tokens, 0)


class Encoder(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True
        self.attention, self.norm = layers.MultiHeadAttention(2, 4), layers.LayerNormalization()
        self.mlp = keras.Sequential([layers.Dense(16, "gelu"), layers.Dense(8)])

    def call(self, x, mask=None):
        x = self.norm(x + self.attention(x, x, attention_mask=mask[:, None, :]))
        return x + self.mlp(x)


class WarmUp(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        step = tf.cast(step + 1, tf.float32)
        return 0.01 * tf.minimum(tf.math.rsqrt(step), step / 8)

    def get_config(self):
        return {}


def build():
    vectorizer = layers.TextVectorization(16, output_sequence_length=6)
    vectorizer.adapt(sentences())
    text = keras.Input((), dtype="string")
    pooled = layers.GlobalAveragePooling1D()(Encoder()(Positions()(vectorizer(text))))
    model = keras.Model(text, layers.Dense(1, "sigmoid")(pooled))
    optimizer = keras.optimizers.Adam(WarmUp(), epsilon=1e-4)
    model.compile(optimizer, "binary_crossentropy", metrics=["accuracy"])
    return model
