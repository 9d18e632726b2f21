"""A triplet loss in steps of its own, on data without labels."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def data(batch):
    triplets = np.random.default_rng(0).normal(size=(22, 3, 5)).astype("float32")
    return {"x": triplets, "batch_size": batch}


class Triplets(keras.Model):
    def __init__(self, encoder, margin=0.5, **options):
        super().__init__(**options)
        self.encoder, self.margin = encoder, margin
        self.tracker = keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.tracker]

    def call(self, triplets):
        anchor, near, far = (self.encoder(row) for row in tf.unstack(triplets, axis=1))
        return tf.reduce_sum((anchor - near) ** 2, -1), tf.reduce_sum((anchor - far) ** 2, -1)

    def losses_of(self, triplets):
        near, far = self(triplets)
        losses = tf.maximum(near - far + self.margin, 0.0)
        self.tracker.update_state(losses)
        return losses

    def train_step(self, triplets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self.losses_of(triplets))
        weights = self.encoder.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"loss": self.tracker.result()}

    def test_step(self, triplets):
        self.losses_of(triplets)
        return {"loss": self.tracker.result()}


def build():
    model = Triplets(
        keras.Sequential([keras.Input((5,)), layers.Dense(4), layers.UnitNormalization()])
    )
    model.compile(keras.optimizers.SGD(0.1, 0.9))
    return model
