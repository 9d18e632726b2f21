"""An encoder, a decoder and a KL term. The noise comes with the data, or is drawn."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def data(batch):
    random = np.random.default_rng(0)
    pixels, noise = random.random((22, 9), "float32"), random.normal(size=(22, 2)).astype("float32")
    return {"x": (pixels, noise), "y": pixels, "batch_size": batch}


class VAE(keras.Model):
    def __init__(self, encoder, decoder, draws, **options):
        super().__init__(**options)
        self.encoder, self.decoder, self.draws = encoder, decoder, draws
        self.seeds, self.divergence = keras.random.SeedGenerator(1), keras.metrics.Mean(name="kl")

    def call(self, inputs, training=False):
        pixels, noise = inputs
        mean, log_variance = self.encoder(pixels)
        if self.draws and training:
            noise = keras.random.normal(tf.shape(mean), seed=self.seeds)
        terms = tf.square(mean) + tf.exp(log_variance) - 1 - log_variance
        divergence = tf.reduce_mean(0.5 * tf.reduce_sum(terms, 1))
        self.add_loss(divergence)
        self.divergence.update_state(divergence)
        return self.decoder(mean + tf.exp(log_variance / 2) * noise)


def build(draws=False):
    pixels = keras.Input((9,))
    hidden = layers.Dense(5, "tanh")(pixels)
    encoder = keras.Model(pixels, [layers.Dense(2)(hidden), layers.Dense(2)(hidden)])
    model = VAE(encoder, keras.Sequential([keras.Input((2,)), layers.Dense(9, "sigmoid")]), draws)
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-4), "binary_crossentropy")
    return model
