"""Data and stopwatches that all the ways share. A *turn* returns rows per second."""

import time
from collections.abc import Callable
from typing import Any

import architectures
import keras
import tensorflow as tf
from cases import CASES

from hvdnb.tools.bench import models

Turn = Callable[[], float]


def optimizer(name: str) -> Any:
    if CASES[name].uses_adam:
        return keras.optimizers.Adam()
    return keras.optimizers.SGD(0.01, momentum=0.9)


def compiled(name: str, optimizer: Any) -> Any:
    model = architectures.build(name)
    model.compile(optimizer, models.loss())
    return model


def rows(name: str, workers: int = 1) -> int:
    return CASES[name].steps * CASES[name].batch_size * workers


def arrays(model: Any, name: str, workers: int = 1, seed: int = 0) -> Any:
    return architectures.random_data(model, rows(name, workers), seed)


def batches(model: Any, name: str, workers: int = 1, seed: int = 0) -> Any:
    """Ready in memory. Keras's own pipeline for arrays autotunes, which stalls it at times."""
    options = tf.data.Options()
    options.autotune.enabled = False
    dataset = tf.data.Dataset.from_tensor_slices(arrays(model, name, workers, seed))
    return dataset.batch(CASES[name].batch_size * workers).cache().with_options(options)


def timed_call(call: Callable[[], Any], count: int) -> Turn:
    def turn() -> float:
        began = time.perf_counter()
        call()
        return count / (time.perf_counter() - began)

    turn()  # Tracing.
    return turn


def timed_epoch(fit: Callable[..., Any], count: int) -> Turn:
    marks: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: marks.append(time.perf_counter()),
        on_epoch_end=lambda *_: marks.append(time.perf_counter()),
    )

    def turn() -> float:
        fit(callbacks=[clock])
        return count / (marks[-1] - marks[-2])

    turn()  # Tracing.
    return turn


def gradient_step(model: Any, optimizer: Any) -> Callable[[Any, Any], Any]:
    loss = models.loss()

    def step(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)
        return value

    return step
