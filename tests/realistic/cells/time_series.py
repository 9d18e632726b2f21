"""Forecasts quantiles from sliding windows, with adapted statistics."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

QUANTILES = np.array([0.1, 0.5, 0.9], "float32")


def series():
    times = np.arange(28, dtype="float32")[:, None]
    return np.hstack([np.sin(times / 3), 20 + times / 5])


def data(batch):
    past, future = series()[:-1], series()[6:, :1]
    return {"x": keras.utils.timeseries_dataset_from_array(past, future, 6, batch_size=batch)}


def pinball(truth, predicted):
    errors = truth - predicted
    return tf.reduce_mean(tf.maximum(QUANTILES * errors, (QUANTILES - 1) * errors), -1)


def build():
    scale = layers.Normalization()
    scale.adapt(series())
    causal = layers.Conv1D(4, 2, padding="causal", dilation_rate=2, activation="tanh")
    model = keras.Sequential([keras.Input((6, 2)), scale, causal, layers.LSTM(4), layers.Dense(3)])
    model.compile(keras.optimizers.Nadam(0.01, epsilon=1e-4), pinball)
    return model
