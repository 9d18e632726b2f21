"""The shorter updates give Keras's weights and state, and are the ones that a fit runs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import SGD, Adam, AdamW, schedules
from recipes import assert_close, classifier, data

import hvdnb
from hvdnb.training.gradients import fused_updates


class Halved(Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


def updated(optimizer, is_sparse, fused=None, jit=False):
    random = np.random.default_rng(0)
    weights = [keras.Variable(random.normal(size=(9, 5)).astype("float32")) for _ in range(2)]
    optimizer.build(weights)
    if fused is not None:
        original = optimizer._backend_update_step

        def update(*arguments):
            fused.append(fused_updates.apply(optimizer, *arguments))
            if not fused[-1]:
                original(*arguments)

        optimizer._backend_update_step = update

    @tf.function(jit_compile=jit, autograph=False)
    def step(values, rows):
        first = tf.IndexedSlices(values, rows, tf.constant([9, 5])) if is_sparse else values
        optimizer.apply([first, values * 3], weights)

    for _ in range(20):
        step(random.normal(size=(9, 5)).astype("float32"), random.integers(0, 7, 9))
    return [variable.numpy() for variable in [*weights, *optimizer.variables]]


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    ("make", "is_fused"),
    [
        (lambda: Adam(0.01), True),
        (lambda: Adam(schedules.CosineDecay(0.1, 20), beta_1=0.0, epsilon=0.1), True),
        (lambda: AdamW(0.01, weight_decay=0.1, use_ema=True), True),
        (lambda: Adam(0.01, gradient_accumulation_steps=3), True),
        (lambda: SGD(0.1, 0.9, nesterov=True), True),
        (lambda: Adam(0.01, amsgrad=True), False),
        (lambda: Halved(0.01), False),
    ],
)
def test_the_result_is_that_of_keras(make, is_fused, is_sparse):
    fused = []
    assert_close(updated(make(), is_sparse, fused), updated(make(), is_sparse), 2e-6)
    assert set(fused) == {is_fused}


def test_adam_on_dense_gradients_is_the_same_to_the_bit():
    assert_close(updated(Adam(0.01), False, []), updated(Adam(0.01), False), 0)


def test_xla_gives_the_same():
    assert_close(updated(Adam(0.01), True, [], jit=True), updated(Adam(0.01), True), 1e-6)


@pytest.mark.parametrize(("optimizer", "name"), [("momentum", "_sgd"), ("clipped adam", "_adam")])
def test_a_fit_takes_the_shorter_update(cluster, optimizer, name):
    def calls():
        from unittest import mock

        with mock.patch.object(fused_updates, name, wraps=getattr(fused_updates, name)) as spy:
            hvdnb.fit(classifier(optimizer=optimizer), *data(8), 4, verbose=0)
        return spy.call_count

    assert min(cluster.run(calls)) > 0
