"""Across hosts, gradients go in buckets while the backward pass runs. The results stay the same."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from recipes import assert_replicas, classifier, data

import hvdnb
from hvdnb.training.gradients import buckets

pytestmark = pytest.mark.slow


@pytest.fixture
def as_across_hosts(cluster):
    cluster.run(
        "from unittest import mock; from hvdnb.worker.context import worker\n"
        "patches = [mock.patch.object(worker(), 'sends_while_computing', True),\n"
        "           mock.patch('hvdnb.training.gradients.buckets._BUCKET_BYTES', 64)]\n"
        "for patch in patches: patch.start()"
    )
    yield cluster
    cluster.run("for patch in patches: patch.stop()")


def tangled():
    """Its weights are listed in another order than they are used, and its loops have state."""
    keras.utils.set_random_seed(1)
    shared, x = layers.Dense(4, "tanh", kernel_regularizer="l2"), keras.Input((4,))
    sequence = layers.RepeatVector(3)(shared(x))
    left, right = layers.GRU(4)(sequence), layers.SimpleRNN(4)(sequence)
    normalised = layers.BatchNormalization(synchronized=True)(shared(left) + right)
    model = keras.Model(x, layers.Dense(8, "softmax")(layers.Dense(300, "tanh")(normalised)))
    model.compile(keras.optimizers.SGD(0.1, 0.9, clipnorm=0.1), "sparse_categorical_crossentropy")
    return model


def trained(build, fit, size, **options):
    model = build()
    fit(model, *data(21), size, shuffle=False, verbose=0, **options)
    return model.get_weights()


@pytest.mark.parametrize(("build", "sharded"), [(classifier, False), (tangled, True)])
def test_the_weights_are_those_of_one_process(as_across_hosts, build, sharded):
    found = as_across_hosts.run(trained, build, hvdnb.fit, 4, shard_optimizer=sharded)
    assert_replicas(found, trained(build, keras.Model.fit, 8))


def test_the_last_layers_gradient_is_computed_before_the_pass_goes_on():
    weights = [tf.Variable(np.eye(512, dtype="float32")) for _ in range(3)]

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            for weight in weights:
                x = tf.tanh(x @ weight)
        gradients = tape.gradient(x, weights)
        in_order = buckets.of([0, 1, 2], gradients, weights)
        assert in_order == [[2], [1], [0]]
        assert gradients[2].op not in buckets._ancestors([gradients[1].op], set())
        buckets.compute_in_order([[gradients[index]] for [index] in in_order])
        for index in (0, 1):
            assert gradients[index + 1].op in buckets._ancestors([gradients[index].op], set())
        return gradients

    assert all(np.any(gradient) for gradient in step(tf.ones((2, 512))))
