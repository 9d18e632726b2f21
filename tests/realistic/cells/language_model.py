"""Predicts the next token, with tied embeddings and a perplexity metric."""

import keras
import numpy as np
from keras import layers, ops


def data(batch):
    tokens = np.random.default_rng(0).integers(0, 12, (22, 7))
    counted = (tokens[:, 1:] > 0).astype("float32")
    return {"x": tokens[:, :-1], "y": tokens[:, 1:], "sample_weight": counted, "batch_size": batch}


class Perplexity(keras.metrics.Mean):
    def update_state(self, truth, logits, sample_weight=None):
        losses = ops.sparse_categorical_crossentropy(truth, logits, from_logits=True)
        return super().update_state(losses, sample_weight)

    def result(self):
        return ops.exp(super().result())


class Decoder(keras.Model):
    def __init__(self, words=12, **options):
        super().__init__(**options)
        self.embedding, self.norm = layers.Embedding(words, 8), layers.LayerNormalization()
        self.attention = layers.MultiHeadAttention(2, 4)

    def call(self, tokens):
        x = self.embedding(tokens)
        x = self.norm(x + self.attention(x, x, use_causal_mask=True))
        return ops.matmul(x, ops.transpose(self.embedding.embeddings))


def build():
    model = Decoder()
    model(np.zeros((1, 6), "int32"))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    optimizer = keras.optimizers.Adam(0.01, epsilon=1e-4)
    model.compile(optimizer, loss, weighted_metrics=[Perplexity(name="perplexity")])
    return model
