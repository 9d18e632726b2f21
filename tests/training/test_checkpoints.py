import json
import os
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import recipes
from recipes import assert_replicas, classifier, data
from support import long

import hvdnb
from hvdnb import CellError, ClusterError

pytestmark = pytest.mark.slow


class FailAt(keras.callbacks.Callback):
    def __init__(self, step, how):
        super().__init__()
        self.step, self.how = step, how

    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == self.step:
            self.how()


def kill_rank_1():
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)


def train(folder, every="3 steps", fail=None, kind="arrays", size=4, plain=False, epochs=4):
    keras.utils.set_random_seed(5)
    middle = [] if plain else [keras.layers.Dropout(0.3), keras.layers.BatchNormalization()]
    model = classifier(*middle, optimizer="clipped adam")
    given = recipes.as_kind("dataset" if kind == "shuffled" else kind, *data(53), size, None)
    if kind == "shuffled":
        given["x"] = given["x"].shuffle(20)
    callbacks = [keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=2, min_delta=9)]
    history = hvdnb.fit(
        model,
        **given,
        epochs=epochs,
        callbacks=callbacks + ([FailAt(*fail)] if fail else []),
        warmup_epochs=0 if plain else 2,
        **({"checkpoint": folder, "checkpoint_every": every} if folder else {}),
    )
    return model.get_weights(), history.history


def test_a_killed_worker_then_restart_and_the_same_cell(cluster, tmp_path, capsys):
    expected = cluster.run(train, None)[0]
    with pytest.raises(ClusterError, match="SIGKILL"):
        cluster.run(train, tmp_path, fail=(11, kill_rank_1))
    assert_replicas(cluster.restart().run(train, tmp_path), expected)
    assert "after step 2 of epoch 2" in capsys.readouterr().out

    saved = sorted(tmp_path.iterdir())
    assert len(saved) == 3
    assert_replicas([keras.models.load_model(saved[-1] / "model.keras").get_weights()], expected[0])
    assert_replicas(cluster.run(train, tmp_path), expected)
    assert "already complete" in capsys.readouterr().out
    assert sorted(tmp_path.iterdir()) == saved
    assert len(cluster.run(train, tmp_path, epochs=5)[0][1]["loss"]) == 5


def test_a_kill_during_a_write_leaves_the_previous_checkpoint(cluster, tmp_path, capsys):
    def die_in_the_next_write():
        def half_a_file(path, **arrays):
            Path(path).write_bytes(b"PK")
            os.kill(os.getpid(), signal.SIGKILL)

        np.savez = half_a_file

    expected = cluster.run(train, None)[0]
    with pytest.raises(ClusterError, match="Rank 0"):
        cluster.run(train, tmp_path, 1, fail=(16, die_in_the_next_write))
    assert (tmp_path / ".checkpoint-partial" / "model.keras").exists()
    assert_replicas(cluster.restart().run(train, tmp_path, 1), expected)
    assert "after epoch 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "every"),
    [("shuffled", "5 steps"), long("pydataset", 2), long("unknown length", "0.001s")],
)
def test_every_input_and_interval_resumes(cluster, kind, every, tmp_path, capsys):
    expected = cluster.run(train, None, kind=kind)[0]
    with pytest.raises(CellError, match="ZeroDivisionError"):
        cluster.run(train, tmp_path, every, (18, lambda: 1 / 0), kind)
    assert_replicas(cluster.run(train, tmp_path, every, kind=kind), expected)
    assert "Resuming" in capsys.readouterr().out


def test_epochs_of_fixed_steps_resume_at_the_end_of_the_data(cluster, tmp_path):
    def fit(epochs, **options):
        model = classifier()
        hvdnb.fit(model, *data(16), 4, epochs, steps_per_epoch=2, **options)
        return model.get_weights()

    cluster.run(fit, 1, checkpoint=tmp_path)
    assert_replicas(cluster.run(fit, 3, checkpoint=tmp_path), cluster.run(fit, 3)[0])


def test_other_workers_resume_from_a_folder_that_only_rank_0_sees(clusters, tmp_path):
    expected = clusters(2).run(train, None, size=6, plain=True)[0]
    with pytest.raises(CellError):
        clusters(2).run(train, tmp_path / "0", fail=(7, lambda: 1 / 0), size=6, plain=True)
    found = clusters(3).run(lambda: train(tmp_path / os.environ["RANK"], size=4, plain=True))
    assert_replicas(found, expected)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


def test_what_cannot_be_resumed_is_refused_and_untouched(cluster, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.glob("*/*")}

    cluster.run(train, tmp_path, 1, plain=True, epochs=1)
    before = contents()
    for make, part in [
        (lambda: classifier(keras.layers.Dense(6), optimizer="clipped adam"), "weights"),
        (lambda: classifier(keras.layers.ReLU(), optimizer="clipped adam"), "layers"),
        (classifier, "optimizer"),
    ]:
        with pytest.raises(CellError, match=f"different model .see its {part}"):
            cluster.run(lambda make=make: hvdnb.fit(make(), *data(9), checkpoint=tmp_path))
    assert contents() == before

    (state,) = tmp_path.glob("*/state.json")
    for text, words in [(json.dumps({"format": 2}), "Upgrade hvdnb"), ("{", "Delete it")]:
        state.write_text(text)
        with pytest.raises(CellError, match=words):
            cluster.run(train, tmp_path, plain=True)
    with pytest.raises(CellError, match="500 steps"):
        cluster.run(train, tmp_path, "often")
