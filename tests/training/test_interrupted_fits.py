"""An interrupt at an awkward moment of a fit. The workers say when that moment has come."""

import time
from pathlib import Path

import keras
import pytest
from recipes import assert_replicas, classifier, data
from support import interrupt_when, long

import hvdnb

pytestmark = pytest.mark.slow


def train(folder, slow_at=None, seconds=2.5):
    def dawdle(place):
        if place == slow_at and not Path(folder, "now").exists():
            Path(folder, "now").touch()
            time.sleep(seconds)

    class Dawdler(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            dawdle("validation")

        def on_train_batch_end(self, batch, logs=None):
            dawdle("step")

    from hvdnb.training.checkpoints import files

    def write(*arguments):
        dawdle("write")
        original(*arguments)

    keras.utils.set_random_seed(5)
    model = classifier()
    original, files.write = files.write, write
    try:
        history = hvdnb.fit(
            model,
            *data(32),
            batch_size=4,
            epochs=2,
            validation_data=data(20),
            callbacks=[Dawdler()],
            checkpoint=Path(folder, "run"),
        )
    finally:
        files.write = original
    return model.get_weights(), history.history


@pytest.mark.parametrize(
    ("place", "resumes"),
    [
        ("write", "after epoch 1"),
        ("validation", "after step 4 of epoch 1"),
        long("step", "after step 1 of epoch 1"),
    ],
)
def test_an_interrupt_waits_for_its_checkpoint(cluster, place, resumes, tmp_path, capsys):
    expected = cluster.run(train, tmp_path / "whole")[0]
    with interrupt_when((tmp_path / "now").exists), pytest.raises(KeyboardInterrupt):
        cluster.run(train, tmp_path, place)
    assert f"checkpoint is written. Run the fit again to go on {resumes}" in capsys.readouterr().err
    assert_replicas(cluster.run(train, tmp_path), expected)
    assert resumes in capsys.readouterr().out


@pytest.mark.parametrize("fit", ["hvdnb.fit(model, verify=False, ", "model.fit("])
def test_an_interrupt_in_the_first_trace_does_not_spoil_the_next_fit(cluster, fit, tmp_path):
    cluster.run(f"""
class Slow(keras.layers.Layer):
    def call(self, inputs, training=False):
        if training and not os.path.exists(f"{tmp_path}/{{r}}"):
            open(f"{tmp_path}/{{r}}", "w").close()
            time.sleep(300)
        return inputs
model = keras.Sequential([keras.Input((3,)), Slow(), keras.layers.Dense(1)])
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), "mse", metrics=["mae"])
x = np.random.default_rng(r).random((16, 3))
""")
    source = f"{fit}x=x, y=x[:, 0], batch_size=4)"
    with (
        interrupt_when(lambda: len(list(tmp_path.iterdir())) == 2),
        pytest.raises(KeyboardInterrupt),
    ):
        cluster.run(source)
    assert cluster.run(f"{source}; hvdnb.check_sync(model); int(model.optimizer.iterations)") == [
        4,
        4,
    ]
