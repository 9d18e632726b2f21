"""The pieces from which training programs are put together: as users write them, right or not."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import hvdnb


class Gate(layers.Layer):
    def build(self, shape):
        self.bias = self.add_weight((shape[-1],), "ones")

    def call(self, x):
        return x * tf.sigmoid(x + self.bias)


class Penalty(layers.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def call(self, x):
        self.add_loss(0.05 * self.reduce(tf.square(x)))
        return x


class Centre(layers.Layer):
    def call(self, x):
        return x - 0.5 * tf.reduce_mean(x, axis=0)


class RunningMean(layers.Layer):
    def build(self, shape):
        self.mean = self.add_weight((shape[-1],), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.mean.assign(0.5 * self.mean + 0.5 * tf.reduce_mean(x, axis=0))
        return x - self.mean


class Positions(layers.Layer):
    def build(self, shape):
        self.table = layers.Embedding(shape[-1], 1)
        self.table.build()

    def call(self, x):
        return x + self.table(ops.arange(x.shape[-1]))[:, 0]


# Each takes and gives (rows, features).
LAYERS = {
    "dense": lambda x: layers.Dense(5, "tanh")(x),
    "relu": lambda x: layers.Dense(6, "relu", kernel_regularizer="l2")(x),
    "activity": lambda x: layers.Dense(5, "tanh", activity_regularizer="l1")(x),
    "constrained": lambda x: layers.Dense(5, kernel_constraint="max_norm")(x),
    "frozen": lambda x: layers.Dense(5, "tanh", trainable=False)(x),
    "layer norm": lambda x: layers.LayerNormalization()(x),
    "synchronised": lambda x: layers.BatchNormalization(synchronized=True, epsilon=0.1)(x),
    "spectral": lambda x: layers.SpectralNormalization(layers.Dense(5, "tanh"))(x),
    "residual": lambda x: x + layers.Dense(x.shape[-1], "tanh")(x),
    "own layer": lambda x: Gate()(x),
    "positions": lambda x: Positions()(x),
    "lambda": lambda x: layers.Lambda(lambda t: tf.nn.softsign(t))(x),
    "ops": lambda x: x - ops.mean(x, axis=-1, keepdims=True),
    "mean penalty": lambda x: Penalty(tf.reduce_mean)(x),
}
LAYERS_OF_A_BATCH = {
    "summed penalty": lambda x: Penalty(tf.reduce_sum)(x),
    "centred": lambda x: Centre()(x),
    "centred by ops": lambda x: x - 0.5 * ops.mean(x, axis=0, keepdims=True),
    "running mean": lambda x: RunningMean()(x),
}


def per_row(y, predicted):
    return tf.reduce_mean(tf.math.log1p(tf.square(y - predicted)), axis=-1)


def per_batch(y, predicted):
    return tf.reduce_mean(tf.square(y - predicted))


def root_of_the_mean(y, predicted):
    return tf.sqrt(per_batch(y, predicted) + 0.01)


def pairwise(y, predicted):
    return per_batch(tf.matmul(y, y, transpose_b=True), tf.matmul(predicted, y, transpose_b=True))


def pairwise_of_all(y, predicted):
    return pairwise(hvdnb.global_batch(y), hvdnb.global_batch(predicted))


def own_masking(y, predicted):
    counted = tf.cast(y > 0, tf.float32)
    losses = keras.losses.sparse_categorical_crossentropy(y, predicted) * counted
    return tf.reduce_sum(losses) / tf.maximum(tf.reduce_sum(counted), 1.0)


class Hits(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="hits")
        self.total = self.add_variable((), "zeros")

    def update_state(self, y, predicted, sample_weight=None):
        self.total.assign_add(tf.reduce_sum(predicted[..., 0]) / 10)

    def result(self):
        return tf.identity(self.total)  # Keras would log the variable's value after validation.


class Largest(Hits):
    def update_state(self, y, predicted, sample_weight=None):
        self.total.assign(tf.maximum(self.total, 9 + tf.reduce_max(predicted)))


class Named(Hits):
    def result(self):
        return {"once": tf.identity(self.total), "double": 2 * self.total}


def spread(y, predicted):
    return tf.math.reduce_std(predicted)


def first_output(y, predicted):
    return tf.reduce_mean(predicted[..., 0])


METRICS = {
    "none": list,
    "own sum": lambda: [Hits()],
    "own mean": lambda: [first_output],
    "own dict": lambda: [Named()],
}
METRICS_OF_A_BATCH = {"spread": lambda: [spread], "largest": lambda: [Largest()]}

# A larger epsilon than Keras's, with which rounding alone decides the step of a weight whose
# gradient is zero, such as a bias before a normalisation.
OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(0.05),
    "momentum": lambda: keras.optimizers.SGD(0.02, momentum=0.9, nesterov=True),
    "adam": lambda: keras.optimizers.Adam(0.01, epsilon=1e-3),
    "adamw": lambda: keras.optimizers.AdamW(0.01, weight_decay=0.1, epsilon=1e-3),
    "rmsprop": lambda: keras.optimizers.RMSprop(0.005, epsilon=1e-3),
    "adagrad": lambda: keras.optimizers.Adagrad(0.05),
    "clipped": lambda: keras.optimizers.SGD(0.1, global_clipnorm=0.2),
    "averaged": lambda: keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5),
    "accumulating": lambda: keras.optimizers.SGD(0.05, gradient_accumulation_steps=2),
    "schedule": lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.05, 9)),
}

CALLBACKS = {
    "none": list,
    "scheduler": lambda: [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.7)],
    "plateau": lambda: [keras.callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=99)],
    "early": lambda: [
        keras.callbacks.EarlyStopping("loss", 99, 1, mode="min", restore_best_weights=True)
    ],
}


class OwnStep(keras.Model):
    def loss_and_outputs(self, batch):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        predicted = self(x, training=True)
        return self.compute_loss(x, y, predicted, weights), predicted

    def gradients(self, batch):
        with tf.GradientTape() as tape:
            loss, predicted = self.loss_and_outputs(batch)
        return tape.gradient(loss, self.trainable_weights), loss, predicted

    def update(self, gradients, batch):
        self.optimizer.apply(gradients, self.trainable_weights)

    def train_step(self, batch):
        gradients, loss, predicted = self.gradients(batch)
        self.update(gradients, batch)
        self.metrics[0].update_state(loss)
        return self.compute_metrics(batch[0], batch[1], predicted)


class Clipping(OwnStep):
    def update(self, gradients, batch):
        super().update(tf.clip_by_global_norm(gradients, 0.1)[0], batch)


class Normalising(OwnStep):
    def update(self, gradients, batch):
        dense = map(tf.convert_to_tensor, gradients)
        super().update([0.3 * gradient / (tf.norm(gradient) + 0.1) for gradient in dense], batch)


class SharpnessAware(OwnStep):
    def update(self, gradients, batch):
        shifts = [0.1 * tf.convert_to_tensor(gradient) for gradient in gradients]
        for weight, shift in zip(self.trainable_weights, shifts, strict=True):
            weight.assign_add(shift)
        gradients, *_ = self.gradients(batch)
        for weight, shift in zip(self.trainable_weights, shifts, strict=True):
            weight.assign_sub(shift)
        super().update(gradients, batch)


class TwoOptimizers(OwnStep):
    def compile(self, **options):
        super().compile(**options)
        self.others = {"head": keras.optimizers.SGD(0.02, momentum=0.5)}

    def update(self, gradients, batch):
        self.optimizer.apply(gradients[:-1], self.trainable_weights[:-1])
        self.others["head"].apply(gradients[-1:], self.trainable_weights[-1:])


class Untracked(OwnStep):
    def train_step(self, batch):
        gradients, loss, _ = self.gradients(batch)
        self.update(gradients, batch)
        return {"loss": loss, "twice": 2 * loss}


class Decorated(OwnStep):
    @tf.function
    def train_step(self, batch):
        return super().train_step(batch)


class Delegating(keras.Model):
    def train_step(self, batch):
        return super().train_step(batch)


class Rescaling(keras.Model):
    """Changes its results after Keras's methods, as a wrapper of a library does."""

    def predict(self, *args, **options):
        return tf.nest.map_structure(lambda array: 2 * array, super().predict(*args, **options))

    def evaluate(self, *args, **options):
        logs = super().evaluate(*args, **options)
        return logs | {"root": float(np.sqrt(abs(logs["loss"])))}


class Summing(OwnStep):
    def loss_and_outputs(self, batch):
        loss, predicted = super().loss_and_outputs(batch)
        rows = tf.shape(tf.nest.flatten(predicted)[0])[0]
        return 0.2 * loss * tf.cast(rows, loss.dtype), predicted


class Squaring(OwnStep):
    def loss_and_outputs(self, batch):
        loss, predicted = super().loss_and_outputs(batch)
        return tf.math.log1p(tf.square(loss)), predicted


STEPS = {
    "plain": OwnStep,
    "clipping": Clipping,
    "normalising": Normalising,
    "sharpness-aware": SharpnessAware,
    "two optimizers": TwoOptimizers,
    "untracked": Untracked,
    "decorated": Decorated,
    "delegating": Delegating,
    "overriding": Rescaling,
}
STEPS_OF_A_BATCH = {"summing": Summing, "squaring": Squaring}


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]
