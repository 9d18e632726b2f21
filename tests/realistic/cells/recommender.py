"""Matrix factorisation of ratings, with users' names looked up in the model."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

USERS = [f"user{number}" for number in range(6)]


def data(batch):
    random = np.random.default_rng(0)
    pairs = {"user": random.choice(USERS, 22), "item": random.integers(0, 9, 22)}
    ratings = random.uniform(1, 5, 22).astype("float32")
    return {"x": tf.data.Dataset.from_tensor_slices((pairs, ratings)).batch(batch)}


class Factorisation(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.lookup = layers.StringLookup(vocabulary=USERS)
        self.users = layers.Embedding(7, 4, "he_normal", embeddings_regularizer="l2")
        self.items, self.biases = layers.Embedding(9, 4, "he_normal"), layers.Embedding(9, 1)

    def call(self, pair):
        product = self.users(self.lookup(pair["user"])) * self.items(pair["item"])
        return tf.reduce_sum(product, 1, keepdims=True) + self.biases(pair["item"])


def build():
    model = Factorisation()
    model({"user": tf.constant(USERS[:1]), "item": tf.constant([0])})
    model.compile(keras.optimizers.Adagrad(0.1), "mse", metrics=["root_mean_squared_error"])
    return model
