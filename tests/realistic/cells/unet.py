"""Segmentation, with a Dice loss for each image and synchronised batch statistics."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def data(batch):
    images = np.random.default_rng(0).random((22, 8, 8, 1), "float32")
    pairs = tf.data.Dataset.from_tensor_slices(images).map(lambda i: (i, tf.round(i)))
    return {"x": pairs.cache().batch(batch).prefetch(tf.data.AUTOTUNE)}


def dice_and_entropy(truth, predicted):
    overlap = tf.reduce_sum(truth * predicted, (1, 2, 3))
    dice = (2 * overlap + 1) / (tf.reduce_sum(truth + predicted, (1, 2, 3)) + 1)
    return 1 - dice + tf.reduce_mean(keras.losses.binary_crossentropy(truth, predicted), (1, 2))


def block(x, filters):
    x = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
    return layers.Activation("elu")(layers.BatchNormalization(synchronized=True)(x))


def build():
    images = keras.Input((8, 8, 1))
    skip = block(images, 3)
    up = layers.Conv2DTranspose(3, 2, 2)(block(layers.MaxPooling2D()(skip), 6))
    masks = layers.Conv2D(1, 1, activation="sigmoid")(block(layers.concatenate([up, skip]), 3))
    model = keras.Model(images, masks)
    overlap = keras.metrics.BinaryIoU(name="iou")
    model.compile(keras.optimizers.SGD(0.05, 0.9), dice_and_entropy, metrics=[overlap])
    return model
