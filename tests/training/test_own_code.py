"""Models that hold the user's own code, tables or statistics give the result of one process."""

import numpy as np
import pytest
import recipes
import scipy.sparse
from recipes import assert_replicas, data
from support import notes

from hvdnb import CellError

pytestmark = pytest.mark.slow

PRELUDE = """
import recipes, scipy.sparse
from keras import layers
x, y = recipes.data(22)
"""


@pytest.fixture
def run(cluster):
    cluster.run(PRELUDE)
    return cluster.run


def test_a_masked_loss_is_evaluated_over_the_global_batch(run):
    words = np.array([[1, 1, 1, 1, 1], [2, 0, 0, 0, 0]])
    found = run(f"""
words, model = np.array({words.tolist()}), recipes.tagger()
before = hvdnb.evaluate(model, words, words, batch_size=1)["loss"]
before, hvdnb.fit(model, words, words, batch_size=1, validation_data=(words, words)).history
""")
    model = recipes.tagger()
    before = model.evaluate(words, words, verbose=0)
    history = model.fit(words, words, validation_data=(words, words), verbose=0).history
    assert_replicas(found, (before, history))


@pytest.mark.parametrize(
    "arguments",
    [
        "loss=keras.losses.SparseCategoricalCrossentropy(ignore_class=1)",
        "loss=keras.losses.SparseCategoricalCrossentropy(reduction=None)",
        "layers.SpectralNormalization(layers.Dense(4)), layers.BatchNormalization(synchronized=True)",
        "metrics=[parts.Named()]",
    ],
)
def test_unusual_losses_layers_and_metrics_with_a_rank_that_runs_out(run, arguments, capsys):
    source = f"""
import parts
keras.utils.set_random_seed(0)
model, options = recipes.classifier({arguments}), {{"shuffle": False, "epochs": 2, "verbose": 0}}
options["validation_data"] = x[:11], y[:11]
model.layers[0].kernel.regularizer = None  # Keras cannot add it to a loss for each row.
"""
    fit = "hvdnb.fit(model, x[:17], y[:17], 4, **options).history, model.get_weights()"
    found, alone = run(source + fit), {}
    exec("import keras" + PRELUDE + source, alone)
    model, (x, y) = alone["model"], data(22)
    history = model.fit(x[:17], y[:17], 8, **alone["options"]).history
    assert_replicas(found, (history, model.get_weights()))
    assert not notes(capsys.readouterr().err)


def test_a_model_that_overrides_fit_evaluate_and_predict(run, capsys):
    found = run("""
model = recipes.preprocessing()
history = hvdnb.fit(model, 255 * x, y, batch_size=4, shuffle=False).history
history, hvdnb.evaluate(model, 255 * x, y), hvdnb.predict(model, 255 * x, batch_size=4)
""")
    model, (x, y) = recipes.preprocessing(), data(22)
    history = model.fit(255 * x, y, batch_size=8, shuffle=False, verbose=0).history
    scores = model.evaluate(255 * x, y, return_dict=True, verbose=0)
    assert_replicas(found, (history, scores, model.predict(255 * x, verbose=0)))
    assert not notes(capsys.readouterr().err)


def test_an_override_that_never_calls_keras_is_named(run, capsys):
    run("""
class Own(keras.Model):
    def predict(self, x):
        return 2 * x
assert np.array_equal(hvdnb.predict(Own(), x), 2 * x)
""")
    assert "Own.predict never calls Keras's predict" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["scipy.sparse.csr_matrix", "tf.sparse.from_dense"])
def test_sparse_inputs_reach_the_model_sparse(run, kind):
    found = run(f"""
model, rows = recipes.on_sparse_rows(), {kind}(x * (x > 0))
hvdnb.fit(model, rows, y, batch_size=4, shuffle=False)
model.get_weights(), hvdnb.predict(model, rows, batch_size=4)
""")
    model, (x, y) = recipes.on_sparse_rows(), data(22)
    rows = scipy.sparse.csr_matrix(x * (x > 0))
    model.fit(rows, y, batch_size=8, shuffle=False, verbose=0)
    assert_replicas(found, (model.get_weights(), model.predict(rows, verbose=0)))


@pytest.mark.parametrize(
    "draw",
    [
        "tf.random.normal(tf.shape(x))",
        "tf.nn.dropout(tf.ones_like(x), 0.5)",
        "keras.random.normal(tf.shape(x), seed=self.seeds)",
        "self.generator.normal(tf.shape(x))",
    ],
)
def test_random_draws_differ_by_rank_and_are_reproducible(run, draw, capsys):
    source = f"""
class Noise(keras.Model):
    def __init__(self):
        super().__init__()
        self.seeds, self.generator = keras.random.SeedGenerator(), tf.random.Generator.from_seed(1)
    def call(self, x):
        return {draw}
keras.utils.set_random_seed(3)
hvdnb.predict(Noise(), np.zeros((2, 64)), batch_size=1)
"""
    first, again = run(source)[0], run(source)[0]
    assert np.array_equal(first, again) and not np.array_equal(*first)
    assert not notes(capsys.readouterr().err)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("model.optimizer.learning_rate = [0.001, 0.1][r]", "the learning rate (0.001 on rank 0)"),
        ("model.layers[1].rate = [0.1, 0.5][r]", "/rate"),
        ("epochs = r + 1", "epochs (1 on rank 0)"),
    ],
)
def test_a_sweep_by_rank_is_told_that_rank_0_decides(run, setting, named, capsys):
    run(
        f"model, epochs = recipes.classifier(layers.Dropout(0.1)), 1\n{setting}\n"
        "hvdnb.fit(model, x, y, epochs=epochs); hvdnb.check_sync(model)"
    )
    said = capsys.readouterr().err
    assert named in said and "For a sweep" in said


def test_a_schedule_with_gathered_passes_is_told_what_counts(run, capsys):
    run("""
schedule = keras.optimizers.schedules.CosineDecay(0.1, 8)
hvd.DistributedOptimizer(keras.optimizers.SGD(schedule), backward_passes_per_step=4);
""")
    assert "divide them by 4" in capsys.readouterr().err


LEARNING = {
    "Normalization()": "x",
    "IntegerLookup(output_mode='one_hot', max_tokens=9, pad_to_max_tokens=True)": "y",
    "Discretization(num_bins=3)": "x",
    "TextVectorization(max_tokens=9, output_mode='tf_idf', pad_to_max_tokens=True)": "tf.strings.as_string(y)",
}


@pytest.mark.parametrize("layer", LEARNING)
def test_a_layer_adapted_on_own_parts_becomes_one_function(run, layer, capsys):
    run(f"""
rows, layer = {LEARNING[layer]}, layers.{layer}
layer.adapt(hvdnb.shard(rows))
model = keras.Sequential([layer, layers.Dense(8)])
model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model(rows)
hvd.broadcast_variables(model.trainable_weights, 0)
""")
    with pytest.raises(CellError, match=r"hvdnb\.adapt"):
        run("hvdnb.check_sync(model)")
    found = run("hvdnb.fit(model, rows, y); hvdnb.check_sync(model); model(rows).numpy()")
    assert np.array_equal(*found) and "hvdnb.adapt" in capsys.readouterr().err


@pytest.mark.parametrize("layer", LEARNING)
def test_adapt_gives_the_layer_of_all_the_data(run, layer):
    found = run(f"""
rows = {LEARNING[layer]}
slices = tf.data.Dataset.from_tensor_slices(rows)
def adapted(adapt, data):
    layer = layers.{layer}
    adapt(layer, data)
    return np.asarray(layer(rows))
ways = [rows, hvdnb.shard(rows), slices.batch(22), hvdnb.shard(slices).batch(11)]
[adapted(hvdnb.adapt, way) for way in ways], adapted(lambda layer, data: layer.adapt(data), rows)
""")
    assert_replicas([ways for ways, _ in found], [found[0][1]] * 4)


def test_rank0_runs_a_callback_on_one_rank_and_all_follow_its_decisions(run):
    found = run("""
made = []
class Tracker(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        made.append(r)
    def on_epoch_end(self, epoch, logs):
        self.model.stop_training = True
callbacks = [hvdnb.rank0(Tracker), hvdnb.rank0(keras.callbacks.LambdaCallback(on_train_end=lambda _: made.append("end")))]
hvdnb.fit(recipes.classifier(), x, y, epochs=3, callbacks=callbacks).epoch, made
""")
    assert found == [([0], [0, "end"]), ([0], [])]
