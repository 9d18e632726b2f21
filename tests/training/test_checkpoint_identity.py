"""A checkpoint knows its model and its settings."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from recipes import assert_replicas, classifier, data

import hvdnb
from hvdnb import CellError

pytestmark = pytest.mark.slow


def said(capsys):
    return "".join(capsys.readouterr())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def compiled_in_a_cell(source, name):
    return eval(compile(source, f"/tmp/ipykernel_{name}/cell.py", "eval"), {})


def wired(cell="1", **changes):
    def option(name, default):
        return changes.get(name, default)

    first = keras.Input((4,))
    a = layers.Dense(4, layers.LeakyReLU(option("slope", 0.1)), **option("dense", {}))(first)
    inner = keras.Input((4,))
    pair = [layers.Dense(4)(inner), inner][:: option("inner order", 1)]
    b = keras.Model(inner, layers.Subtract()(pair))(a)
    b = layers.Add()([b, a if "skip" in changes else first])
    b = option("operation", ops.sin)(b) * option("factor", 2.0)
    b = ops.clip(b, -9.0, option("most", 9.0))
    b = layers.Lambda(compiled_in_a_cell(option("code", "lambda x: x + 1"), cell))(b)
    b = layers.Rescaling(option("scales", [1.0, 2.0, 3.0, 4.0]))(b)
    b = layers.Dropout(0.1)(b, **option("call", {}))
    words = layers.IntegerLookup(output_mode="multi_hot")
    words.adapt(np.array(option("words", [1, 1, 2])))
    counted = ops.cast(words(ops.cast(first, "int64")), "float32")
    model = keras.Model(first, layers.Dense(8)(layers.Concatenate()([b, counted])))
    model.compile("sgd", {model.output_names[0]: "sparse_categorical_crossentropy"})
    return model


def test_another_graph_is_refused_and_the_same_one_resumes(cluster, tmp_path, capsys):
    def fit(*args, **changes):
        hvdnb.fit(wired(*args, **changes), *data(8), checkpoint=tmp_path)

    cluster.run(fit)
    before = contents(tmp_path)
    for change, words in [
        ({"skip": True}, "wired otherwise"),
        ({"inner order": -1}, "wired otherwise"),
        ({"operation": ops.cos}, "was Sin and is now Cos"),
        ({"call": {"training": True}}, "wired otherwise"),
        ({"slope": 0.2}, "negative_slope was 0.1 and is now 0.2"),
        ({"code": "lambda x: x + 2"}, "code of Lambda function has changed"),
    ]:
        with pytest.raises(CellError, match=f"different model .see its layers.*{words}"):
            cluster.run(fit, **change)
    assert contents(tmp_path) == before

    def fit_loaded():
        path = max(tmp_path.glob("*/model.keras"))
        hvdnb.fit(keras.models.load_model(path, safe_mode=False), *data(8), checkpoint=tmp_path)

    said(capsys)
    cluster.run(fit, "2", code="lambda renamed: renamed + 1")
    cluster.run(fit_loaded)
    assert said(capsys).count("already complete") == 2


def test_a_graph_with_numbers_from_other_data_goes_on_and_says_so(cluster, tmp_path, capsys):
    def fit(epochs, **changes):
        return hvdnb.fit(wired(**changes), *data(8), epochs=epochs, checkpoint=tmp_path).epoch

    cluster.run(fit, 1)
    changes = {"factor": 3.0, "most": 8.0, "scales": [1.0, 2.0, 3.0, 5.0], "words": [1, 2, 2]}
    changes["dense"] = {"kernel_regularizer": "l2"}
    assert cluster.run(fit, 2, **changes) == [[0, 1]] * 2
    text = said(capsys)
    for words in (
        "constants was [2.0] and is now [3.0]",
        "x_max was 9.0 and is now 8.0",
        "Rescaling scale was",
        "vocabulary was 3 words",
        "kernel_regularizer was None and is now L2",
    ):
        assert words in text
    cluster.run(fit, 2, **changes)
    assert "already complete" in said(capsys)


def fit_as_cells_do(folder, kind, epochs):
    """With sizes that depend on the number of workers, and rows in a new order each time."""
    size, (x, y) = int(os.environ["WORLD_SIZE"]), data(23)
    order = np.random.default_rng().permutation(23)
    if kind == "arrays":
        given = {"x": x[order], "y": y[order], "batch_size": 4, "validation_data": (x, y)}
    elif kind == "parts":
        x, y = hvdnb.shard(x, y, even=True)
        given = {"x": x, "y": y, "batch_size": 8 // size, "validation_split": 0.25}
    else:
        rows = tf.data.Dataset.from_tensor_slices((x[order], y[order])).shuffle(23)
        given = {"x": rows.batch(8 // size, drop_remainder=True), "steps_per_epoch": 2 // size}
    return hvdnb.fit(classifier(), **given, epochs=epochs, checkpoint=folder).epoch


@pytest.mark.parametrize("kind", ["arrays", "parts", "pipeline"])
def test_the_same_cell_resumes_quietly_on_any_workers(clusters, kind, tmp_path, capsys):
    for epochs, workers in enumerate([2, 2, 1], 1):
        found = clusters(workers).run(fit_as_cells_do, tmp_path, kind, epochs)
        assert found[0] == list(range(epochs))
    text = said(capsys)
    assert text.count("Resuming") == 2 and "differs" not in text


@pytest.mark.parametrize("kind", ["arrays", "memmap", "pipeline"])
def test_large_data_is_told_from_other_data(cluster, kind, tmp_path, capsys):
    def fit(scale=1, reverse=False):
        x = scale * np.random.default_rng(0).random((40, 200, 200), "float32")
        x, y = (part[::-1] if reverse else part for part in (x, np.arange(40.0)))
        if kind == "memmap":
            np.save(path := tmp_path / f"{os.getpid()}.npy", x)
            x = np.load(path, mmap_mode="r")
        given = [tf.data.Dataset.from_tensor_slices((x, y)).batch(20)] if kind == "pipeline" else []
        model = keras.Sequential([layers.GlobalAveragePooling1D(), layers.Dense(1)])
        model.compile("sgd", "mse")
        hvdnb.fit(model, *(given or (x, y)), checkpoint=tmp_path / "run")

    cluster.run(fit)
    cluster.run(fit, reverse=kind != "memmap")
    assert "already complete" in said(capsys)
    cluster.run(fit, scale=2)
    assert "the checksum of the data was" in said(capsys)


def test_settings_that_only_one_keras_version_has_do_not_matter(cluster, tmp_path, capsys):
    def fit():
        hvdnb.fit(classifier(), *data(8), checkpoint=tmp_path)

    cluster.run(fit)
    (state,) = tmp_path.glob("*/state.json")
    text = state.read_text()
    state.write_text(text.replace('"use_bias"', '"gone"').replace('"nesterov"', '"gone"'))
    assert state.read_text() != text
    cluster.run(fit)
    assert "already complete" in said(capsys)


def test_other_settings_are_named_with_both_values(cluster, tmp_path, capsys):
    def fit(rows=16, seed=0, rate=0.1, momentum=0.9, frozen=False, compiled=(), **options):
        model = classifier()
        model.layers[0].trainable = not frozen
        compiled = {"loss": "sparse_categorical_crossentropy"} | dict(compiled)
        model.compile(keras.optimizers.SGD(rate, momentum), **compiled)
        hvdnb.fit(model, *data(rows, seed), **{"batch_size": 4} | options, checkpoint=tmp_path)
        return float(model.optimizer.learning_rate), int(model.optimizer.iterations)

    cluster.run(fit)
    before = contents(tmp_path)
    for change, words in [
        ({"rows": 12}, "rows in the data was 16 and is now 12; the new one is used"),
        ({"seed": 1}, "the checksum of the data was"),
        ({"rate": 0.5}, "rate was 0.1 and is now 0.5; the checkpoint's 0.1 is used"),
        ({"momentum": 0.5}, "momentum was 0.9 and is now 0.5"),
        ({"rate": keras.optimizers.schedules.CosineDecay(0.1, 9)}, "is now CosineDecay"),
        ({"compiled": {"loss": "mse"}}, "was sparse_categorical_crossentropy and is now mse"),
        ({"compiled": {"loss_weights": 2.0}}, "loss_weights was None and is now 2.0"),
        ({"batch_size": 2}, "batch_size was 4 and is now 2"),
        ({"class_weight": {0: 2}}, "class_weight was None and is now [[0, 2.0]]"),
        ({"shuffle": False}, "shuffle was True and is now False"),
        ({"steps_per_epoch": 1}, "steps_per_epoch was None and is now 1"),
        ({"frozen": True}, "frozen layers was empty and is now Dense 1"),
    ]:
        cluster.run(fit, **change)
        text = said(capsys)
        assert words in text and "Nothing was trained" in text
        assert "already complete" not in text and "Resuming" not in text
    assert contents(tmp_path) == before

    assert cluster.run(fit, frozen=True, rate=0.25, epochs=2) == [(0.25, 2)] * 2
    assert "it starts afresh" in said(capsys)
    cluster.run(fit, frozen=True, rate=0.25, epochs=2)
    assert "already complete" in said(capsys)


def test_more_epochs_are_not_advised_for_a_run_that_a_callback_stopped(cluster, tmp_path, capsys):
    def fit(batch_size):
        early = keras.callbacks.EarlyStopping("loss", min_delta=9)
        options = {"epochs": 9, "callbacks": [early], "checkpoint": tmp_path}
        hvdnb.fit(classifier(), *data(16), batch_size=batch_size, **options)

    cluster.run(fit, 4)
    cluster.run(fit, 4)
    assert "already complete: a callback stopped it after epoch 2" in said(capsys)
    cluster.run(fit, 2)
    text = said(capsys)
    assert "the saved run was stopped by a callback" in text and "raise epochs" not in text


def test_a_live_or_loaded_model_whose_rate_has_moved_resumes_quietly(cluster, tmp_path, capsys):
    def fit_in_turns():
        def fit(model, epochs, *callbacks):
            plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=9)
            options = {"callbacks": [plateau, *callbacks], "warmup_epochs": 1}
            hvdnb.fit(model, *data(16), 4, epochs, checkpoint=tmp_path, **options)

        model = classifier()
        fit(model, 2)
        with pytest.raises(ZeroDivisionError):
            fit(model, 4, keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0))
        fit(model, 4)
        fit(keras.models.load_model(min(tmp_path.glob("*/model.keras"))), 4)
        fit(classifier(), 4)

    cluster.run(fit_in_turns)
    text = said(capsys)
    assert text.count("Resuming") == 4 and "differs" not in text


def test_changed_code_of_a_subclass_is_said_and_goes_on(cluster, tmp_path, capsys):
    source = """
import hvdnb
class Own(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)
    def call(self, x):
        return self.dense(x) * {}
own = Own()
own.compile("sgd", "mse")
len(hvdnb.fit(own, np.ones((4, 2)), np.ones(4), epochs={}, checkpoint="{}").epoch)
"""
    for _ in range(2):
        cluster.run(source.format(1, 1, tmp_path))
    assert "already complete" in said(capsys)
    assert cluster.run(source.format(2, 2, tmp_path)) == [2, 2]
    assert "the code of Own.call has changed" in said(capsys)


def test_saved_statistics_come_with_the_saved_weights_on_every_rank(cluster, tmp_path, capsys):
    def fit(epochs, shift=0, **options):
        x, y = data(16)
        scaled = layers.Normalization()
        scaled.adapt(x + shift)
        model = keras.Sequential([keras.Input((4,)), scaled, *classifier().layers])
        model.compile("sgd", "sparse_categorical_crossentropy")
        if shift:
            hvdnb.fit(model, x, y, 4)  # Leaves a traced step with the other statistics.
        hvdnb.fit(model, x, y, 4, epochs, shuffle=False, **options)
        return model(tf.constant(x)).numpy()

    cluster.run(fit, 1, checkpoint=tmp_path)
    assert_replicas(cluster.run(fit, 2, 5, checkpoint=tmp_path), cluster.run(fit, 2)[0])
    assert "adapted mean was" in said(capsys)
