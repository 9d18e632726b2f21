"""Reverses padded sequences, with attention and teacher forcing."""

import keras
import numpy as np
from keras import layers


def data(batch):
    random = np.random.default_rng(0)
    sources = [random.integers(2, 9, random.integers(1, 6)) for _ in range(22)]

    def padded(rows):
        return keras.utils.pad_sequences(rows, 6, padding="post")

    x = {"source": padded(sources), "so_far": padded([[1, *row[:0:-1]] for row in sources])}
    return {"x": x, "y": padded([row[::-1] for row in sources]), "batch_size": batch}


def build():
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in ("source", "so_far")}
    embed = layers.Embedding(9, 4, mask_zero=True)
    memory, state = layers.GRU(5, return_sequences=True, return_state=True)(embed(inputs["source"]))
    decoded = layers.GRU(5, return_sequences=True)(embed(inputs["so_far"]), initial_state=state)
    joined = layers.Add()([decoded, layers.Attention()([decoded, memory])])
    model = keras.Model(inputs, layers.Dense(9, "softmax")(joined))
    optimizer = keras.optimizers.RMSprop(0.01, epsilon=1e-4, global_clipnorm=0.1)
    model.compile(optimizer, "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    return model
