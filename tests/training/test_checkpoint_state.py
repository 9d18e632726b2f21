"""All of a run's state comes back, and that of a run that went NaN never does."""

import os
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from packaging.version import Version
from recipes import Batches, assert_replicas, classifier, data
from released.make import FITS

import hvdnb
from hvdnb import CellError

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parent / "released"


def said(capsys):
    return "".join(capsys.readouterr())


def failing_after(steps):
    seen = []

    def count(batch, logs):
        seen.append(batch)
        if len(seen) == steps:
            raise RuntimeError("broken off")

    return keras.callbacks.LambdaCallback(on_train_batch_end=count)


class ManyOptimizers(keras.Model):
    """Each layer has its own, held in another way. The last is first used in the fourth step."""

    def __init__(self, eager):
        super().__init__()
        keras.utils.set_random_seed(0)
        adam = keras.optimizers.Adam
        self.parts = [layers.Dense(4, "tanh") for _ in range(5)]
        self.by_name = {self.parts[0].name: adam(0.01, use_ema=True, ema_overwrite_frequency=3)}
        self.nested = [(keras.optimizers.LossScaleOptimizer(adam(0.02), dynamic_growth_steps=3),)]
        self.parts[2].own = adam(0.03)
        self.holder = SimpleNamespace(early=adam(0.04), late=keras.optimizers.Adagrad(0.05))
        self.holder.noise = tf.random.Generator.from_seed(int(os.environ["RANK"]))
        self.steps = 0 if eager else tf.Variable(0)
        self.compile(run_eagerly=eager)

    def get_config(self):
        raise KeyError("anything")

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x

    def optimizers(self):
        found = [*self.by_name.values(), self.nested[0][0], self.parts[2].own, self.holder.early]
        return [*found, self.holder.late]

    def train_step(self, x):
        if self.run_eagerly:
            self.steps += 1
        else:
            self.steps.assign_add(1)
        with tf.GradientTape() as tape:
            wanted = x / tf.cast(self.steps, "float32") + self.holder.noise.normal([4])
            loss = tf.reduce_mean((self(x) - wanted) ** 2)
        gradients = tape.gradient(loss, [part.weights for part in self.parts])
        used = 4 if self.run_eagerly and self.steps < 4 else 5
        for optimizer, own, part in zip(
            self.optimizers()[:used], gradients, self.parts, strict=False
        ):
            optimizer.apply(own, part.weights)
        return {"loss": loss}


@pytest.mark.parametrize("eager", [False, True])
def test_every_optimizer_and_counter_resumes_exactly(cluster, eager, tmp_path, capsys):
    def fit(model, *callbacks, **options):
        hvdnb.fit(model, data(16)[0], None, 4, 4, callbacks=callbacks, shuffle=False, **options)
        return model.get_weights(), [[v.numpy() for v in o.variables] for o in model.optimizers()]

    def break_off_twice():
        model = ManyOptimizers(eager)
        # The second time, the live model is a step ahead of its checkpoint.
        for steps in (4, 3):
            with pytest.raises(RuntimeError, match="broken off"):
                fit(model, failing_after(steps), checkpoint=tmp_path)
        return fit(ManyOptimizers(eager), checkpoint=tmp_path)

    expected = cluster.run(lambda: fit(ManyOptimizers(eager)))[0]
    assert_replicas(cluster.run(break_off_twice), expected, 0)
    text = said(capsys)
    assert text.count("Resuming") == 2 and "differs" not in text


def test_another_map_is_named(cluster, tmp_path, capsys):
    def fit(factor):
        # Its assertion's message holds the layer's name, which is new each time.
        checked = layers.Lambda(lambda x: (tf.debugging.assert_less(x, 99.0), x * factor)[1])
        rows = tf.data.Dataset.from_tensor_slices(data(8)).map(lambda x, y: (checked(x), y))
        hvdnb.fit(classifier(), rows.batch(4), checkpoint=tmp_path)

    for factor, differs in ((2.0, False), (2.0, False), (3.0, True)):
        cluster.run(fit, factor)
        assert ("the functions in the data" in said(capsys)) == differs


def test_lora_goes_on_learning(cluster, tmp_path):
    def fit(epochs, **options):
        model = classifier()
        model.layers[0].enable_lora(2)
        hvdnb.fit(model, *data(16), 4, epochs, shuffle=False, **options)
        return model.get_weights()

    cluster.run(fit, 1, checkpoint=tmp_path)
    assert_replicas(cluster.run(fit, 2, checkpoint=tmp_path), cluster.run(fit, 2)[0], 0)


def test_in_mid_epoch_the_schedule_the_log_and_a_shuffling_dataset_go_on(cluster, tmp_path):
    class Rolling(Batches):
        def __getitem__(self, index):
            return super().__getitem__((index + self.__dict__.get("turns", 0)) % len(self))

        def on_epoch_end(self):
            self.turns = self.__dict__.get("turns", 0) + 1

    def fit(*callbacks, **options):
        model = classifier()
        callbacks += (keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),)
        given = Rolling(*data(16), 2)
        hvdnb.fit(model, given, epochs=3, shuffle=False, callbacks=callbacks, **options)
        return model.get_weights()

    def break_off():
        options = {"checkpoint": tmp_path / "run", "checkpoint_every": "1 step"}
        with pytest.raises(RuntimeError, match="broken off"):
            fit(keras.callbacks.CSVLogger(tmp_path / "log"), failing_after(7), **options)
        return fit(keras.callbacks.CSVLogger(tmp_path / "log"), **options)

    assert_replicas(cluster.run(break_off), cluster.run(fit)[0], 0)
    assert [line[0] for line in (tmp_path / "log").read_text().splitlines()] == list("e012")


def test_an_optimizer_that_one_rank_has_built_is_sent_for_its_own_weights(cluster):
    def fit():
        model = ManyOptimizers(eager=True)
        model(np.ones((1, 4)))
        if os.environ["RANK"] == "0":
            model.holder.early.build(model.parts[3].weights)
            model.holder.early.iterations.assign(7)
        hvdnb.fit(model, data(8)[0])
        return [variable.numpy() for variable in model.holder.early.variables]

    found = cluster.run(fit)
    assert_replicas(found, found[0])
    assert found[1][0] == 8 and len(found[1]) == 6


def fit_spoiled(folder, row=None, callbacks=(), model=None, epochs=3, **options):
    x, y = data(16)
    if row is not None:
        x[row] = np.nan
    model = model or classifier()
    options |= {"checkpoint": folder, "callbacks": callbacks, "shuffle": False}
    hvdnb.fit(model, x, y, 2, epochs, **options)
    return model.get_weights()


@pytest.mark.parametrize("terminates", [False, True])
def test_a_nan_run_keeps_its_last_good_checkpoint(cluster, terminates, tmp_path, capsys):
    callbacks = [keras.callbacks.TerminateOnNaN()] if terminates else []
    for _ in range(2):  # Row 10 is rank 1's in the third step.
        cluster.run(fit_spoiled, tmp_path, 10, callbacks, checkpoint_every="1 step")
        text = said(capsys)
        assert "NaN or infinite" in text and "already complete" not in text
    found = cluster.run(fit_spoiled, tmp_path, None, callbacks)
    text = said(capsys)
    assert "last good checkpoint" in text and "after step 2 of epoch 1" in text
    assert_replicas(found, cluster.run(fit_spoiled, None)[0])
    assert not list(tmp_path.glob(".*"))


def test_a_nan_run_without_a_good_checkpoint_starts_afresh(cluster, tmp_path, capsys):
    def twice_with_one_model():
        model = classifier()
        with pytest.raises(RuntimeError, match="broken off"):
            fit_spoiled(tmp_path, 0, [failing_after(2)], model)
        fit_spoiled(tmp_path, model=model)

    with pytest.raises(CellError, match="Build the model again"):
        cluster.run(twice_with_one_model)
    said(capsys)
    assert np.isfinite(cluster.run(fit_spoiled, tmp_path)[0][0]).all()
    assert "this one starts afresh" in said(capsys)


def test_after_nan_a_new_rate_is_used(cluster, tmp_path, capsys):
    def fit():
        fit_spoiled(tmp_path, 10, model=(model := classifier()), checkpoint_every="1 step")
        model.optimizer.learning_rate.assign(0.03125)
        weights = fit_spoiled(tmp_path, model=model)
        return bool(np.isfinite(weights[0]).all()), float(model.optimizer.learning_rate)

    assert cluster.run(fit) == [(True, 0.03125)] * 2
    assert "rate was 0.1 and is now 0.03125; the new one is used" in said(capsys)


def test_overflows_of_the_loss_scale_and_infinite_constants_are_no_nan(cluster, tmp_path, capsys):
    def fit():
        half = layers.Dense(6, dtype="mixed_float16")
        constant = layers.LayerNormalization()
        infinite = keras.initializers.Constant(-np.inf)
        constant.add_weight(shape=(2,), initializer=infinite, trainable=False)
        wrap = partial(keras.optimizers.LossScaleOptimizer, initial_scale=2.0**22)
        model = classifier(half, constant, wrap=wrap)
        fit_spoiled(tmp_path, model=model, checkpoint_every="4 steps")
        return float(model.optimizer.dynamic_scale)

    scale = cluster.run(fit)[0]
    assert scale < 2**22 and cluster.run(fit) == [scale] * 2
    text = said(capsys)
    assert "already complete" in text and "NaN" not in text


def released(cluster, folder, *kinds):
    """Copies these checkpoints, and returns the weights that the first kind's fit must end with."""
    cluster.run("import hvdnb" + FITS)
    for kind in kinds:
        shutil.copytree(RELEASED / kind, folder, dirs_exist_ok=True)
    with np.load(RELEASED / kinds[0] / "expected.npz") as expected:
        return list(expected.values())


@pytest.mark.parametrize("kind", ["arrays", "pipeline", "subclass"])
def test_checkpoints_of_the_first_release_resume_exactly(cluster, kind, tmp_path, capsys):
    expected = released(cluster, tmp_path, kind)
    assert_replicas(cluster.run(f"released_fit({kind!r}, '{tmp_path}')"), expected, 1e-6)
    text = said(capsys)
    assert "Resuming" in text and "after step 1 of epoch 3" in text and "differs" not in text


def test_the_first_releases_nan_is_passed_over_and_its_graph_known(cluster, tmp_path, capsys):
    expected = released(cluster, tmp_path, "arrays", "nan")
    if Version(keras.__version__) >= Version("3.16"):  # An older one cannot rebuild that model.
        with pytest.raises(CellError, match="wired otherwise"):
            cluster.run(f"released_fit('arrays', '{tmp_path}', rewired=True)")
    assert_replicas(cluster.run(f"released_fit('arrays', '{tmp_path}')"), expected, 1e-6)
    assert "last good checkpoint" in said(capsys)
