import os

import keras
import numpy as np
import pytest
import recipes
import scipy.sparse
import tensorflow as tf
from recipes import assert_close, assert_replicas, classifier, data
from support import long

import hvdnb

KINDS = ["memmap", "dataset", "unknown length", "generated", "pydataset", "records"]


def everything(kind, rows, size, folder):
    model, (x, y) = classifier(), data(rows)
    given = recipes.as_kind(kind, x, y, size, folder)
    held_out = given["x"] if "y" not in given else (given["x"], y)
    history = hvdnb.fit(model, **given, epochs=2, shuffle=False, validation_data=held_out)
    inputs = {name: value for name, value in given.items() if name != "y"}
    scores = hvdnb.evaluate(model, **given)
    return model.get_weights(), history.history, scores, hvdnb.predict(model, **inputs)


def everything_alone(rows, size):
    model, (x, y) = classifier(), data(rows)
    history = model.fit(x, y, size, 2, 0, shuffle=False, validation_data=(x, y))
    scores = model.evaluate(x, y, verbose=0, return_dict=True)
    return model.get_weights(), history.history, scores, model.predict(x, verbose=0)


QUICK_SIZES = [(1, 7), (2, 7), (3, 37), (4, 1)]
SIZES = [(workers, rows) for workers in (1, 2, 3, 4) for rows in (1, 7, 37)]


@pytest.mark.parametrize(("workers", "rows"), [s if s in QUICK_SIZES else long(*s) for s in SIZES])
def test_arrays_of_ragged_sizes(clusters, workers, rows):
    found = clusters(workers).run(everything, "arrays", rows, 4, None)
    assert_replicas(found, everything_alone(rows, 4 * workers))


@pytest.mark.parametrize(("workers", "rows"), [(3, 37), long(4, 5)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_every_kind_of_input(clusters, kind, workers, rows, tmp_path):
    recipes.save_as_files(*data(rows), tmp_path)
    found = clusters(workers).run(everything, kind, rows, 4, tmp_path)
    assert_replicas(found, everything_alone(rows, 4 * workers))


def two_headed(fit, evaluate, predict, size):
    model, (x, y, weights) = recipes.two_headed(), recipes.two_headed_data(51)
    options = {"shuffle": False, "validation_split": 0.3, "validation_batch_size": 4}
    history = fit(model, x, y, size, 2, 0, sample_weight=weights, **options)
    scores = evaluate(model, x, y, 4, 0, sample_weight=weights, return_dict=True)
    # With a ragged last batch, Keras's figures for each output's own loss depend on the batch size.
    logs = {**history.history, **scores}
    exact = {name: logs[name] for name in logs if not name.endswith(("kind_loss", "odd_loss"))}
    return model.get_weights(), exact, history.history["loss"], predict(model, x, verbose=0)


@pytest.mark.parametrize("workers", [long(1), long(2), 3, long(4)])
@pytest.mark.slow
def test_dicts_sample_weights_top_5_auc_and_precision(clusters, workers):
    found = clusters(workers).run(two_headed, hvdnb.fit, hvdnb.evaluate, hvdnb.predict, 4)
    model = keras.Model
    assert_replicas(found, two_headed(model.fit, model.evaluate, model.predict, 4 * workers))


def loss_reduced_by(reduction):
    return classifier(loss=keras.losses.SparseCategoricalCrossentropy(reduction=reduction))


CASES = {
    "class weights": lambda: (classifier(), data(27), {"class_weight": {0: 3.0, 5: 0.1}}),
    "xla": lambda: (classifier(optimizer="clipped adam", jit_compile=True), data(27), {}),
    "eager": lambda: (classifier(run_eagerly=True), data(27), {}),
    "masked": lambda: (recipes.tagger(), recipes.sentences(27), {}),
    "summed loss": lambda: (loss_reduced_by("sum"), data(27), {}),
    "weighted mean": lambda: (
        loss_reduced_by("mean_with_sample_weight"),
        data(27),
        {"sample_weight": np.arange(27.0) + 1},
    ),
    "synchronised": lambda: (
        classifier(keras.layers.BatchNormalization(synchronized=True)),
        data(31),
        {},
    ),
    "nesterov": lambda: (classifier(optimizer="nesterov"), data(27), {}),
    "steps per epoch": lambda: (classifier(), data(48), {"steps_per_epoch": 2}),
}


def trained(case, fit, size):
    model, (x, y), options = CASES[case]()
    fit(model, x, y, size, 2, 0, shuffle=False, **options)
    return model.get_weights()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_training_variants(clusters, case):
    found = clusters(3).run(trained, case, hvdnb.fit, 4)
    assert_replicas(found, trained(case, keras.Model.fit, 12))


def test_each_outputs_own_loss_is_the_mean_over_the_rows(clusters):
    x, y, _ = recipes.two_headed_data(51)
    found = clusters(3).run(lambda: hvdnb.evaluate(recipes.two_headed(), x, y, batch_size=4))
    assert_replicas(found, recipes.two_headed().evaluate(x, y, 51, 0, return_dict=True))


class Tally(keras.metrics.Metric):
    def __init__(self, combine):
        super().__init__(name="tally")
        self.combine = combine
        self.value = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(self.combine(self.value, tf.reduce_sum(y_pred[:, 0]) + 1))

    def result(self):
        return self.value


def test_a_custom_metric_is_exact_or_refused(cluster):
    def evaluate(combine, function=hvdnb.evaluate):
        return function(classifier(metrics=[Tally(combine)]), *data(9), 2, 0, return_dict=True)

    assert_replicas(cluster.run(evaluate, tf.add), evaluate(tf.add, keras.Model.evaluate))
    with pytest.raises(hvdnb.CellError, match="'tally' keeps a maximum"):
        cluster.run(evaluate, tf.maximum)


class OwnStep(keras.Sequential):
    def train_step(self, batch):
        x, y = batch
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x))
        self.second.apply(tape.gradient(loss, self.weights), self.weights)
        return {"own": loss}


def trained_by_own_step(fit, size, jit):
    model = OwnStep(classifier().layers)
    model.second = recipes.OPTIMIZERS["momentum"]()
    model.compile(loss="sparse_categorical_crossentropy", jit_compile=jit)
    fit(model, *data(27), size, 2, 0, shuffle=False)
    return model.get_weights()


@pytest.mark.parametrize("jit", [False, True])
def test_a_custom_train_step_with_its_own_optimizer(cluster, jit, capsys):
    found = cluster.run(trained_by_own_step, hvdnb.fit, 4, jit)
    assert_replicas(found, trained_by_own_step(keras.Model.fit, 8, False))
    assert ("without XLA" in capsys.readouterr().err) == jit


class Autoencoder(keras.Model):
    """Has no `call`, and takes the bare inputs as its batch."""

    def __init__(self, width):
        super().__init__()
        keras.utils.set_random_seed(0)
        dense = keras.layers.Dense
        self.net = keras.Sequential([keras.Input((4,)), dense(width), dense(4)])
        self.compile(recipes.OPTIMIZERS["momentum"]())

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.reduce_sum((self.net(x) - x) ** 2, axis=1)) / 9
        self.optimizer.apply(tape.gradient(loss, self.net.weights), self.net.weights)
        return {"error": loss}


def test_a_model_without_labels_call_or_config_trains_and_resumes(cluster, tmp_path, capsys):
    def fit(function, size, epochs, **options):
        model = Autoencoder(2)
        function(model, data(27)[0], batch_size=size, epochs=epochs, shuffle=False, **options)
        return model.get_weights()

    cluster.run(fit, hvdnb.fit, 4, 1, checkpoint=tmp_path)
    found = cluster.run(fit, hvdnb.fit, 4, 3, checkpoint=tmp_path)
    assert "Resuming" in capsys.readouterr().out
    assert_replicas(found, fit(keras.Model.fit, 8, 3))


@pytest.mark.parametrize("arguments", ["self, scale=1.0, **options", "self, scale"])
def test_a_model_that_keras_cannot_rebuild_is_never_pulled_altered(cluster, arguments, monkeypatch):
    cluster.run(f"""
class Scaled(keras.Model):
    def __init__({arguments}):
        super().__init__()
        self.scale, self.dense = scale, keras.layers.Dense(1)
    def call(self, x): return self.dense(x) * self.scale
    def get_config(self): return {{}}
scaled = Scaled(10.0); scaled(tf.ones((1, 2)));
""")
    assert cluster.pull("scaled").scale == 10.0
    # Then it travels as it is saved.
    monkeypatch.setattr(cluster._session.runner, "same_keras", False)
    with pytest.raises(hvdnb.UsageError, match=r"get_config.*get_weights"):
        cluster.pull("scaled")


def decided(fit, size, folder):
    model = classifier()
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=1),
        keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
        keras.callbacks.CSVLogger(folder / "log.csv", append=True),
        keras.callbacks.ModelCheckpoint(folder / "best.keras", save_best_only=True),
    ]
    history = fit(
        model, *data(37), size, 40, 0, callbacks, validation_data=data(9, 1), shuffle=False
    )
    best = keras.models.load_model(folder / "best.keras").get_weights()
    return model.get_weights(), best, history.history, len((folder / "log.csv").read_text().split())


def test_callbacks_decide_as_in_one_process_and_write_once(clusters, tmp_path_factory):
    found = clusters(3).run(decided, hvdnb.fit, 4, tmp_path_factory.mktemp("many"))
    expected = decided(keras.Model.fit, 12, tmp_path_factory.mktemp("one"))
    assert len(expected[2]["loss"]) < 40
    assert_replicas(found, expected)


def test_tensorboard_writes_once(cluster, tmp_path):
    board = f"keras.callbacks.TensorBoard({str(tmp_path)!r})"
    cluster.run(
        f"import recipes; hvdnb.fit(recipes.classifier(), *recipes.data(9), callbacks=[{board}])"
    )
    assert len(list(tmp_path.glob("train/events*"))) == 1


def test_ranks_with_different_weights_use_rank_0s_and_keep_their_own(cluster, capsys):
    def predict():
        model = classifier(seed=1 + hvd.rank())  # noqa: F821
        return hvdnb.predict(model, data(7)[0], batch_size=2), model.get_weights()

    (first, _), (second, own) = cluster.run(predict)
    assert_replicas([first, second], classifier().predict(data(7)[0], verbose=0))
    assert_close(own, classifier(seed=2).get_weights(), 0)
    assert "rank 0's are used" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["memmap", "generated", "own parts"])
def test_predictions_stream_to_files_in_order(clusters, kind, tmp_path):
    x, y = data(101)
    recipes.save_as_files(x, y, tmp_path)

    def predict():
        own = kind == "own parts"
        inputs = hvdnb.shard(x) if own else recipes.as_kind(kind, x, y, 4, tmp_path)["x"]
        return hvdnb.predict(classifier(), inputs, batch_size=4, output=tmp_path / "out")

    (path,) = set(clusters(3).run(predict))
    assert [str(file) for file in (tmp_path / "out").iterdir()] == [path]
    assert_close(np.load(path), classifier().predict(x, verbose=0))


def test_each_output_streams_to_its_own_file(cluster, tmp_path):
    x, *_ = recipes.two_headed_data(1)
    paths, _ = cluster.run(lambda: hvdnb.predict(recipes.two_headed(), x, output=tmp_path))
    found = {name: np.load(path) for name, path in paths.items()}
    assert_close(found, recipes.two_headed().predict(x, verbose=0))


def bag_of_words(fit, size):
    x, y = data(24)
    keras.utils.set_random_seed(0)
    inputs = keras.Input(x.shape[1:], sparse=True)
    model = keras.Model(inputs, keras.layers.Dense(1)(inputs))
    model.compile(keras.optimizers.Adam(0.1), "mse")
    fit(model, scipy.sparse.csr_matrix(x * (x > 0)), y, size, 2, 0, shuffle=False)
    return model.get_weights()


def test_adam_on_a_sparse_input_whose_columns_several_ranks_use(cluster):
    found = cluster.run(lambda: bag_of_words(hvdnb.fit, 4))
    assert_replicas(found, bag_of_words(keras.Model.fit, 8))


@pytest.mark.parametrize("start", [2, 9])
def test_ranks_that_number_their_layers_differently_report_one_set_of_metrics(
    cluster, start, tmp_path
):
    def train(on_workers):
        # As if rank 1 had made more layers before. From 9, they also sort in another order.
        first = start if on_workers and os.environ["RANK"] == "1" else 1
        names = [f"dense_{first}", f"dense_{first + 1}"]
        keras.utils.set_random_seed(0)
        x = np.random.default_rng(0).normal(size=(22, 4)).astype("float32")
        source = keras.Input((4,))
        model = keras.Model(source, [keras.layers.Dense(4, name=name)(source) for name in names])
        model.compile("sgd", "mse", metrics=[["mae"], ["mae"]])
        y = [x, 3 * x]
        if on_workers:
            for epochs in (1, 2):
                hvdnb.fit(model, x, y, 4, epochs, shuffle=False, checkpoint=tmp_path)
            return hvdnb.evaluate(model, x, y, batch_size=11)
        model.fit(x, y, 8, 2, shuffle=False, verbose=0)
        return model.evaluate(x, y, 22, verbose=0, return_dict=True)

    first, second = cluster.run(train, True)
    assert first == second == pytest.approx(train(False), abs=1e-5)
