"""A student learns from a frozen teacher, through `compute_loss`."""

import keras
import numpy as np
from keras import layers, ops


def data(batch):
    random = np.random.default_rng(0)
    return {"x": random.normal(size=(22, 5)), "y": random.integers(0, 4, 22), "batch_size": batch}


class Distiller(keras.Model):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher

    def compile(self, optimizer, metrics, hard_loss, soft_loss, temperature):
        super().compile(optimizer, metrics=metrics)
        self.hard_loss, self.soft_loss, self.temperature = hard_loss, soft_loss, temperature

    def call(self, x):
        return self.student(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        soft = [ops.softmax(logits / self.temperature) for logits in (self.teacher(x), y_pred)]
        return 0.3 * self.hard_loss(y, y_pred) + 0.7 * self.soft_loss(*soft) * self.temperature**2


def build():
    teacher = keras.Sequential([keras.Input((5,)), layers.Dense(16, "relu"), layers.Dense(4)])
    teacher.compile("adam", "mse")
    teacher.trainable = False
    model = Distiller(keras.Sequential([keras.Input((5,)), layers.Dense(4)]), teacher)
    hard = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    accuracy = keras.metrics.SparseCategoricalAccuracy()
    model.compile(keras.optimizers.SGD(0.1, 0.9), [accuracy], hard, keras.losses.KLDivergence(), 3)
    return model
