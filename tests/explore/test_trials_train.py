"""Keras in a sweep, and what people bring along to a fit."""

import re

import keras
import numpy as np
import pytest
from support import assert_healthy, long

import hvdnb
from hvdnb.client.cell import Cell
from hvdnb.client.sweep.running import sweep_cell

X = np.random.default_rng(0).normal(size=(50, 4)).astype("float32")
Y = X.sum(1, keepdims=True)
DATA = """
x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32"); y = x.sum(1, keepdims=True)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]); model.compile("sgd", "mse")
"""


def make_trial():
    def trial(rate, on_workers=True, checkpoint=None):
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input((4,)), keras.layers.Dense(5, "tanh"), keras.layers.Dense(1)]
        )
        model.compile(keras.optimizers.Adam(rate), "mse")
        options = {"epochs": 2, "shuffle": False, "verbose": 0}
        if not on_workers:
            losses = model.fit(X, Y, 12, **options).history["loss"]
            return losses, model.evaluate(X, Y, verbose=0), model.predict(X, verbose=0)
        rows = 12 // hvd.size()
        hvdnb.fit(model, X, Y, rows, checkpoint=checkpoint, **options)
        if rate < 0.002:
            1 / (hvd.size() - 1 - hvd.rank())
        return hvdnb.evaluate(model, X, Y)["loss"], hvdnb.predict(model, X)

    return trial


@pytest.mark.parametrize(("workers", "per_trial"), [(2, 1), (2, 2), long(4, 2)])
def test_each_trial_equals_one_process(clusters, workers, per_trial):
    cluster, trial = clusters(workers), make_trial()
    first, failed, last = cluster.sweep(trial, {"rate": [0.01, 0.001, 0.05]}, per_trial)
    assert "ZeroDivisionError" in failed.error and len(failed.history["loss"]) == 2
    for record in first, last:
        expected = trial(**record.params, on_workers=False)
        for found, wanted in zip((record.history["loss"], *record.result), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert_healthy(cluster)


def test_each_trial_has_its_own_checkpoints_and_resumes_from_them(cluster, tmp_path, capsys):
    trial = make_trial()
    before = cluster.sweep(lambda rate: trial(rate, checkpoint=tmp_path), {"rate": [0.01, 0.05]})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rate=0.01", "rate=0.05"]
    (again,) = cluster.sweep(lambda rate: trial(rate, checkpoint=tmp_path), {"rate": [0.05]})
    assert again.result[0] == before[1].result[0] and not again.history


def test_traces_and_keras_settings_do_not_carry_over_and_a_shared_file_is_named(
    cluster, tmp_path, capsys
):
    cluster.run(DATA + "traced = tf.function(lambda: tf.constant(rate))")
    source = f"""if rate < 2: keras.mixed_precision.set_global_policy("mixed_bfloat16")
found = int(traced()), keras.layers.Dense(1).compute_dtype
keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]).save_weights("{tmp_path}/a.weights.h5")"""
    outputs = {}
    sweep_cell(
        cluster._session,
        Cell(
            source, "Cell", outputs=["found"], deliver=outputs.update, sweep={"rate": [0, 1, 2, 3]}
        ),
    )
    assert outputs["found"] == [(0, "bfloat16"), (1, "bfloat16"), (2, "float32"), (3, "float32")]
    assert capsys.readouterr().err.count("a.weights.h5 too") == 1


def test_a_model_from_outside_may_be_evaluated_but_training_it_is_named(cluster, capsys):
    alone = cluster.run(DATA + "hvdnb.fit(model, x, y); hvdnb.evaluate(model, x, y)['loss']")[0]
    records = cluster.sweep(lambda n: hvdnb.evaluate(model, x, y, n)["loss"], {"n": [8, 32]})
    assert [record.result for record in records] == pytest.approx([alone] * 2)
    assert "in place" not in capsys.readouterr().err
    cluster.sweep(lambda n: len(hvdnb.fit(model, x, y).epoch), {"n": [1]})
    assert "changed the workers' model in place" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("program", "said"),
    [
        ("x[45, 2] = np.nan; fit(shuffle=False)", r"NaN in step 3 of epoch 1, first on rank 1\.\n  rank 1: x has NaN or infinite values in row 45\."),
        ("y[[9, 9]] = np.inf; fit(validation_split=0.25)", r"infinite in step \d of epoch 1, first on rank (\d)\.\n  rank \1: y has .* in row 9\."),
        ("x[20] = 1e30; fit(shuffle=False)", r"step 2 of epoch 1, first on rank 0\.\n  rank 0: Its batch was rows 16-23, whose values are finite"),
        ("x[45] = np.nan; x, y = hvdnb.shard(x, y); fit(shuffle=False)", r"step 2 .* rank 1: x has .* row 13 of its part"),
        ("model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), 'mse'); x[9] = np.nan if r else 0; model.fit(x, y, 8, shuffle=False)", r"NaN in step 2 of epoch 1, first on rank 1\.$"),
        ("for n in (loop := hvdnb.progress(range(9))): loop.log(loss=np.nan if n >= 5 - r else 1)", r"NaN in step 5 of epoch 1, first on rank 1\.$"),
    ],
)  # fmt: skip
def test_the_first_loss_that_is_not_finite_is_named_once(cluster, program, said, capsys):
    cluster.run(f"{DATA}fit = lambda **more: hvdnb.fit(model, x, y, 8, 2, **more)\n{program}\npass")
    text = capsys.readouterr().err
    assert text.count("the loss became") == 1 and re.search(said, text, re.DOTALL | re.MULTILINE), (
        text
    )


def test_a_seeded_fit_that_shares_no_work_says_so(cluster, capsys):
    cluster.run(f"keras.utils.set_random_seed(0){DATA}model.fit(x, y, verbose=0); None")
    assert "every rank has repeated the same training" in capsys.readouterr().err


def test_a_validation_loss_that_is_not_finite_is_named_once(cluster, capsys):
    cluster.run(f"{DATA}x[60] = np.nan; hvdnb.fit(model, x, y, 8, 3, validation_split=0.25); None")
    assert re.findall(r"the .*loss became .*?,", capsys.readouterr().err) == [
        "the validation loss became NaN in epoch 1,"
    ]


def test_a_pruned_trial_keeps_the_epoch_that_it_was_pruned_for(cluster):
    def trial(last):
        import optuna

        def prune(epoch, logs):
            if epoch == last:
                raise optuna.TrialPruned

        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        hvdnb.fit(model, X, Y, epochs=9, callbacks=[keras.callbacks.LambdaCallback(None, prune)])

    (record,) = cluster.sweep(trial, {"last": [1]})
    assert (record.status, len(record.history["loss"])) == ("pruned", 2)


def test_weights_that_are_ruined_behind_a_finite_loss_are_named(cluster, capsys):
    hidden = "keras.layers.Lambda(lambda v: tf.where(tf.math.is_nan(v), 0.0, v))"
    cluster.run(f"""{DATA}x[3] = np.nan
model = keras.Sequential([keras.layers.Dense(1), {hidden}]); model.compile("sgd", "mse")
hvdnb.fit(model, x, y, verify=False); None""")
    assert "although the loss has not" in capsys.readouterr().err


def test_tqdm_shows_while_it_runs_and_a_widget_says_why_it_does_not(kernel):
    cell = "%%hvd\nfrom tqdm.auto import tqdm\nfor _ in tqdm(range(20)): time.sleep(0.1)"
    said = kernel.ok(cell).text
    assert len(set(re.findall(r"(\d+)/20", said))) > 4 and "20/20" in said and "hvdnb:" not in said
    assert (
        "shows only as text" in kernel.ok("%%hvd\nimport ipywidgets\nipywidgets.IntSlider()").text
    )


TRACKED = {
    "callback": "with mlflow.start_run():\n    history = fit(callbacks=[mlflow.keras.MlflowCallback()])",
    "autolog": "mlflow.keras.autolog(log_models=False)\nhistory = fit()",
    "autolog in a run": "mlflow.autolog(log_models=False)\nwith mlflow.start_run():\n    history = fit()",
}


@pytest.mark.long
@pytest.mark.slow
def test_mlflow_and_tensorboard_record_one_run_with_the_metrics_of_all_rows(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorflow import make_ndarray

    monkeypatch.chdir(tmp_path)  # MLflow writes its artifacts into the working folder.
    prelude = f"""import keras, mlflow, numpy as np{DATA}
mlflow.set_tracking_uri("sqlite:///{tmp_path}/runs.db")
fit = lambda **more: hvdnb.fit(model, x, y, 8, 2, validation_split=0.25, **more).history"""
    read = """mlflow.flush_async_logging()
runs = mlflow.search_runs(output_format="list")
[(run.data.metrics["loss"], run.data.metrics["val_loss"]) for run in runs], history["loss"][-1], history["val_loss"][-1]"""
    with hvdnb.Cluster(workers=2, env=["MLFLOW_DISABLE_TELEMETRY=true"]) as cluster:
        cluster.run(prelude)
        (history, _) = cluster.run(f"fit(callbacks=[keras.callbacks.TensorBoard('{tmp_path}')])")
        (file,) = (tmp_path / "train").iterdir()
        logged = EventAccumulator(str(file)).Reload().Tensors("epoch_loss")
        assert [make_ndarray(each.tensor_proto) for each in logged] == pytest.approx(
            history["loss"]
        )
        for name, program in TRACKED.items():
            cluster.run(
                f"hvdnb.once(lambda: mlflow.set_experiment({name!r}).name)\nmlflow.set_experiment({name!r})\n{program}"
            )
            ((runs, *expected),) = cluster.run(read, ranks=0)
            assert runs == [pytest.approx(tuple(expected))], name
        cluster.run("mlflow.set_experiment('callback')")
        logged = cluster.sweep(lambda n: mlflow.log_param("n", n), {"n": range(4)})
        assert [record.error for record in logged] == [None] * 4
