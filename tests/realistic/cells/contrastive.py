"""Two towers, where the other rows of a batch are the negatives."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def data(batch):
    pairs = np.random.default_rng(0).normal(size=(22, 2, 5)).astype("float32")
    return {"x": pairs, "y": np.zeros(22, "float32"), "batch_size": batch}


def in_batch_negatives(_, embedded):
    logits = tf.matmul(embedded[:, 0], embedded[:, 1], transpose_b=True) / 0.5
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(logits)[0]), logits)


def build(loss=in_batch_negatives):
    towers = layers.EinsumDense("btf,tfe->bte", (2, 4))
    model = keras.Sequential([keras.Input((2, 5)), towers, layers.UnitNormalization()])
    model.compile(keras.optimizers.SGD(0.1), loss)
    return model
