"""With shard_optimizer=True a rank holds a part of the state, and the result is one process's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers
from recipes import assert_close, assert_replicas
from support import long

import hvdnb
from hvdnb import CellError
from hvdnb.worker.context import worker

pytestmark = pytest.mark.slow


def without_decayed_bias():
    optimizer = optimizers.AdamW(0.01, weight_decay=0.1, epsilon=1e-3, global_clipnorm=0.1)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def adam(**options):
    # With a smaller epsilon, the rounding of a gradient near 0 decides the direction of a step.
    return optimizers.Adam(0.01, epsilon=1e-3, **options)


OPTIMIZERS = {
    "adam": adam,
    "clipped by norm": lambda: adam(clipnorm=0.05, amsgrad=True),
    "clipped by global norm": without_decayed_bias,
    "clipped by value": lambda: optimizers.SGD(0.1, 0.9, nesterov=True, clipvalue=0.01),
    "accumulating": lambda: adam(gradient_accumulation_steps=2, use_ema=True, clipnorm=0.05),
    "loss scale": lambda: optimizers.LossScaleOptimizer(adam(global_clipnorm=0.1)),
    "adagrad": lambda: optimizers.Adagrad(0.1),
    "adadelta": lambda: optimizers.Adadelta(1.0),
    "adamax": lambda: optimizers.Adamax(0.01, epsilon=1e-3),
    "ftrl": lambda: optimizers.Ftrl(0.1, l1_regularization_strength=1e-4),
    "lion": lambda: optimizers.Lion(0.001),
    "nadam": lambda: optimizers.Nadam(0.01, epsilon=1e-3),
    "rmsprop": lambda: optimizers.RMSprop(0.01, momentum=0.5, centered=True, epsilon=1e-3),
    "sgd": lambda: optimizers.SGD(0.1),
}
QUICK = ("clipped by global norm", "accumulating")


class OwnStep(keras.Sequential):
    def train_step(self, batch):
        x, y = batch
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x, training=True))
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 0.1)
        self.optimizer.apply(gradients, self.trainable_weights)
        return {"loss": loss}


def build(optimizer="adam", kind=keras.Sequential, **options):
    """Has a sparse gradient, a kernel of three axes, a constraint, and rows that divide unevenly."""
    keras.utils.set_random_seed(1)
    body = [
        layers.Embedding(101, 16),
        layers.Conv1D(41, 2, activation="tanh"),
        layers.Flatten(),
        layers.Dense(25, "tanh", kernel_constraint=keras.constraints.MaxNorm(1.0)),
        layers.Dense(8, "softmax"),
    ]
    model = kind([keras.Input((3,), dtype="int32"), *body])
    model.compile(OPTIMIZERS[optimizer](), "sparse_categorical_crossentropy", **options)
    return model


def data():
    random = np.random.default_rng(0)
    return random.integers(0, 101, (25, 3)), random.integers(0, 8, 25)


def state(model):
    return model.get_weights(), [variable.numpy() for variable in model.optimizer.variables]


def fit(model, size=4, epochs=2, **options):
    options = {"shuffle": False, "shard_optimizer": True, "verbose": 0} | options
    hvdnb.fit(model, *data(), size, epochs, **options)
    return state(model)


def alone(model, size=12, epochs=2):
    model.fit(*data(), size, epochs, 0, shuffle=False)
    return state(model)


@pytest.mark.parametrize("name", [name if name in QUICK else long(name) for name in OPTIMIZERS])
def test_each_optimizer_gives_the_weights_and_state_of_one_process(clusters, name):
    assert_replicas(clusters(3).run(lambda: fit(build(name))), alone(build(name)))


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [{"jit_compile": True}, {"run_eagerly": True}, {"kind": OwnStep}],
    ids=["xla", "eager", "own step"],
)
def test_other_kinds_of_step(clusters, options):
    assert_replicas(clusters(3).run(lambda: fit(build(**options))), alone(build(**options)))


@pytest.mark.long
def test_sharded_and_whole_fits_take_turns(clusters):
    def train():
        model = build()
        return [fit(model, epochs=1, shard_optimizer=on) for on in (False, True, False)][-1]

    assert_replicas(clusters(3).run(train), alone(build(), epochs=3))


def test_four_workers_hold_a_quarter_of_adams_state_each(clusters):
    def held():
        model = keras.Sequential([keras.Input((2048,)), layers.Dense(4096), layers.Dense(1)])
        model.compile("adam", "mse")
        sizes, memory = [], []

        def measure(*_):
            sizes.append(sum(variable.numpy().nbytes for variable in model.optimizer.variables))
            # The process's own size also counts what TensorFlow keeps for the next step.
            memory.append(tf.config.experimental.get_memory_info("CPU:0")["current"])

        for on in (False, True):
            probe = keras.callbacks.LambdaCallback(on_epoch_end=measure)
            x = np.eye(8, 2048)
            hvdnb.fit(model, x, x[:, 0], 1, callbacks=[probe], shard_optimizer=on)
        return sizes[1] / sizes[0], (memory[0] - memory[1]) / sizes[0]

    for share, freed in clusters(4).run(held):
        assert share < 0.26 and freed > 0.6


def test_a_checkpoint_resumes_on_another_number_of_workers(clusters, tmp_path):
    clusters(3).run(lambda: fit(build(), 4, 1, checkpoint=tmp_path, checkpoint_every="1 steps"))
    clusters(2).run(lambda: fit(build(), 6, 2, checkpoint=tmp_path))
    found = clusters(4).run(lambda: fit(build(), 3, 3, checkpoint=tmp_path, shard_optimizer=False))
    assert_replicas(found, alone(build(), epochs=3))


@pytest.mark.long
def test_what_callbacks_save_and_load(clusters, tmp_path, capsys):
    def train():
        model, early = build(), tmp_path / "early.weights.h5"

        def save_and_load(step, logs):
            model.save_weights(early)
            model.load_weights(early)

        saver = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
        own = keras.callbacks.LambdaCallback(on_train_batch_end=save_and_load)
        fit(model, callbacks=[saver, *([own] if worker().rank == 1 else [])])
        return state(model)

    assert_replicas(clusters(3).run(train), alone(build()))
    assert "not the optimizer's state, which is split" in capsys.readouterr().err
    assert_close(state(keras.models.load_model(tmp_path / "1.keras")), alone(build(), epochs=1))


def test_the_state_is_whole_after_one_rank_has_failed(clusters):
    def fail_in_second_epoch(epoch, logs):
        if epoch == 1 and worker().rank == 1:
            raise RuntimeError("broken off")

    cluster = clusters(3)
    cluster.push(build=build, fit=fit, fail=fail_in_second_epoch)
    source = "model = build(); fit(model, callbacks=[keras.callbacks.LambdaCallback(fail)])"
    with pytest.raises(CellError, match="broken off"):
        cluster.run(source)
    assert_close(state(cluster.pull("model", rank=2)), alone(build(), epochs=1))


@pytest.mark.long
def test_a_fit_goes_on_in_the_cell_that_caught_a_failure(clusters):
    def train():
        model = build("adagrad")
        stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fit(model, callbacks=[stop])
        with pytest.raises(hvdnb.UsageError, match="split among the ranks"):
            model.optimizer.apply([tf.zeros(w.shape) for w in model.trainable_weights])
        return fit(model, epochs=1)

    assert_replicas(clusters(3).run(train), alone(build("adagrad")))


def test_an_optimizer_that_needs_whole_weights_is_refused(cluster):
    source = """
model = keras.Sequential([keras.layers.Dense(1)]); model.compile(keras.optimizers.Lamb(), 'mse')
hvdnb.fit(model, np.eye(4), np.ones(4), shard_optimizer=True)"""
    with pytest.raises(CellError, match=r"Lamb may need a whole weight.*Leave out"):
        cluster.run(source)
