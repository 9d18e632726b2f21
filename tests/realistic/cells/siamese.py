"""One encoder for two images, and a contrastive loss that a factory makes."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def data(batch):
    random = np.random.default_rng(0)
    pairs = list(random.random((2, 22, 6, 6, 1), "float32"))
    return {"x": pairs, "y": random.integers(0, 2, (22, 1)).astype("float32"), "batch_size": batch}


def contrastive(margin):
    def loss(is_same, distance):
        apart = tf.maximum(margin - distance, 0)
        return tf.reduce_mean(is_same * distance**2 + (1 - is_same) * apart**2)

    return loss


def build():
    encoder = keras.Sequential(
        [layers.Conv2D(2, 3, activation="tanh"), layers.Flatten(), layers.Dense(4)]
    )
    images = [keras.Input((6, 6, 1)), keras.Input((6, 6, 1))]
    distance = layers.Lambda(lambda pair: tf.norm(pair[0] - pair[1], axis=1, keepdims=True))
    model = keras.Model(images, distance([encoder(image) for image in images]))
    model.compile(keras.optimizers.SGD(0.1), contrastive(1.5))
    return model
