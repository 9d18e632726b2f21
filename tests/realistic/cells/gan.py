"""Two networks, two optimizers and no `call`. The noise comes with the data, or is drawn."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def data(batch):
    noise, real = np.random.default_rng(0).normal(size=(2, 22, 3)).astype("float32")
    return {"x": noise, "y": real + 2, "batch_size": batch}


class GAN(keras.Model):
    def __init__(self, generator, discriminator, draws):
        super().__init__()
        self.generator, self.discriminator, self.draws = generator, discriminator, draws
        self.seeds = keras.random.SeedGenerator(1)
        self.d_loss, self.g_loss = (
            keras.metrics.Mean(name="d_loss"),
            keras.metrics.Mean(name="g_loss"),
        )

    def compile(self, d_optimizer, g_optimizer, loss_fn):
        super().compile()
        self.d_optimizer, self.g_optimizer, self.loss_fn = d_optimizer, g_optimizer, loss_fn

    @property
    def metrics(self):
        return [self.d_loss, self.g_loss]

    def judge(self, noise, real):
        labels = tf.concat([tf.zeros_like(real[:, :1]), tf.ones_like(real[:, :1])], 0)
        loss = self.loss_fn(labels, self.discriminator(tf.concat([self.generator(noise), real], 0)))
        self.d_loss.update_state(loss)
        return loss

    def fool(self, noise):
        verdicts = self.discriminator(self.generator(noise))
        loss = self.loss_fn(tf.ones_like(verdicts), verdicts)
        self.g_loss.update_state(loss)
        return loss

    def train_step(self, batch):
        noise, real = batch
        if self.draws:
            noise = keras.random.normal(tf.shape(noise), seed=self.seeds)
        with tf.GradientTape() as tape:
            loss = self.judge(noise, real)
        weights = self.discriminator.trainable_weights
        self.d_optimizer.apply(tape.gradient(loss, weights), weights)
        with tf.GradientTape() as tape:
            loss = self.fool(noise)
        weights = self.generator.trainable_weights
        self.g_optimizer.apply(tape.gradient(loss, weights), weights)
        return self.get_metrics_result()

    def test_step(self, batch):
        self.judge(*batch)
        self.fool(batch[0])
        return self.get_metrics_result()

    def predict_step(self, batch):
        return self.generator(keras.utils.unpack_x_y_sample_weight(batch)[0])


def network(outputs):
    return keras.Sequential(
        [keras.Input((3,)), layers.Dense(6), layers.LeakyReLU(), layers.Dense(outputs)]
    )


def build(draws=False):
    model = GAN(network(3), network(1), draws)
    optimizers = [keras.optimizers.Adam(0.01, beta_1=0.5, epsilon=1e-4) for _ in range(2)]
    model.compile(*optimizers, keras.losses.BinaryCrossentropy(from_logits=True))
    return model
