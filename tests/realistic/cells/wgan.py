"""A critic that takes several steps in a loop, with a penalty on its inputs' gradients."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def data(batch):
    noise, real = np.random.default_rng(0).normal(size=(2, 22, 3)).astype("float32")
    return {"x": noise, "y": real + 2, "batch_size": batch}


def network(outputs):
    return keras.Sequential([keras.Input((3,)), layers.Dense(6, "tanh"), layers.Dense(outputs)])


class WGAN(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.generator, self.critic = network(3), network(1)
        self.optimizers = {
            name: keras.optimizers.SGD(0.02, 0.5) for name in ("generator", "critic")
        }
        self.distance = keras.metrics.Mean(name="distance")

    def call(self, noise):
        return self.generator(noise)

    def critics_loss(self, noise, real):
        fake = self(noise)
        between = (fake + real) / 2
        with tf.GradientTape() as tape:
            tape.watch(between)
            scores = self.critic(between)
        penalty = tf.reduce_mean((tf.norm(tape.gradient(scores, between), axis=1) - 1) ** 2)
        distance = self.critic(real) - self.critic(fake)
        self.distance.update_state(distance)
        return 3 * penalty - tf.reduce_mean(distance)

    def descend(self, name, loss_function):
        with tf.GradientTape() as tape:
            loss = loss_function()
        weights = getattr(self, name).trainable_weights
        self.optimizers[name].apply(tape.gradient(loss, weights), weights)

    def train_step(self, batch):
        for _ in range(2):
            self.descend("critic", lambda: self.critics_loss(*batch))
        self.descend("generator", lambda: -tf.reduce_mean(self.critic(self(batch[0]))))
        return {"distance": self.distance.result()}

    def test_step(self, batch):
        self.critics_loss(*batch)
        return {"distance": self.distance.result()}


def build():
    model = WGAN()
    model.compile()
    return model
