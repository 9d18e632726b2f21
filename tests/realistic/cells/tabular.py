"""A data frame of numbers and categories, with a rare class."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers

FIT = {"class_weight": {0: 1.0, 1: 3.0}}


def table():
    random = np.random.default_rng(0)
    columns = {
        "age": random.uniform(18, 80, 22),
        "town": random.choice(["Oslo", "Köln", "Lima"], 22),
        "plan": random.choice([10, 20, 50], 22),
    }
    return pd.DataFrame(columns), pd.Series(random.random(22) < 0.3, dtype=int)


def data(batch):
    frame, churned = table()
    towns = tf.constant(frame[["town"]].to_numpy(object))  # Keras takes no frame of strings.
    x = {"age": frame[["age"]], "plan": frame[["plan"]], "town": towns}
    return {"x": x, "y": churned, "batch_size": batch}


def build():
    frame, _ = table()
    encoders = {
        "age": layers.Normalization(),
        "town": layers.StringLookup(output_mode="one_hot"),
        "plan": layers.IntegerLookup(output_mode="one_hot"),
    }
    types = {"age": "float32", "town": "string", "plan": "int64"}
    inputs = {name: keras.Input((1,), dtype=types[name], name=name) for name in frame}
    for name, encoder in encoders.items():
        encoder.adapt(frame[[name]].to_numpy())
    wide = layers.concatenate([keras.ops.cast(encoders[n](inputs[n]), "float32") for n in frame])
    both = layers.concatenate([wide, layers.Dense(6, "relu")(wide)])
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(both))
    metrics = [keras.metrics.AUC(curve="PR", name="pr"), keras.metrics.Recall(name="recall")]
    model.compile(keras.optimizers.Ftrl(0.1), "binary_crossentropy", metrics=metrics)
    return model
