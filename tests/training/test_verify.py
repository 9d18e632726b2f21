"""`hvdnb.verify`, and the same check inside `fit`, `evaluate` and `predict`."""

import pytest
from recipes import assert_close
from support import assert_healthy, long, notes

pytestmark = pytest.mark.slow

PRELUDE = """
import random, recipes
from keras.src.backend.common import global_state
from keras import layers
x, y = recipes.data(40)
class Own(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function
    def call(self, x):
        return self.function(x)
def centred():
    return recipes.classifier(Own(lambda t: t - tf.reduce_mean(t, 0)))
def noisy():
    # Older releases of Keras keep this generator when they are seeded.
    global_state.set_global_attribute("global_seed_generator", None)
    keras.utils.set_random_seed(0)
    own = Own(lambda t: t + tf.random.normal(tf.shape(t)))
    return recipes.classifier(own, layers.Dropout(0.3), layers.BatchNormalization(), optimizer="clipped adam")
entropy = keras.losses.sparse_categorical_crossentropy
def stateful():
    model = keras.Sequential([keras.Input((4,), 4), layers.Reshape((4, 1)), layers.SimpleRNN(8, "softmax", stateful=True)])
    model.compile("sgd", entropy)
    return model
"""


@pytest.fixture
def run(cluster):
    cluster.run(PRELUDE)
    return cluster.run


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("centred()", "depends on the other rows of its batch"),
        (
            "recipes.classifier(loss=lambda y, p: tf.reduce_sum(entropy(y, p)))",
            "a sum over the batch",
        ),
        (
            "recipes.classifier(loss=lambda y, p: tf.reduce_max(entropy(y, p)))",
            "not a mean over rows",
        ),
        ("recipes.classifier(metrics=[lambda y, p: tf.reduce_max(p)])", "weights are not affected"),
        ("stateful()", "carries state"),
    ],
)
def test_a_difference_is_named_with_its_cause(run, model, cause, capsys):
    reports = run(f"model = {model}; hvdnb.verify(model, x, y, batch_size=4)")
    assert not any(report.ok for report in reports) and repr(reports[0]) == repr(reports[1])
    assert cause in repr(reports[0]) and "<td" in reports[0]._repr_html_()
    run("hvdnb.fit(model, x, y, batch_size=4);")
    said = capsys.readouterr().err
    assert "one process" in said and cause in said


def test_dropout_noise_and_batch_statistics_are_set_aside(run, capsys):
    report = run("hvdnb.verify(noisy(), x, y, batch_size=4)")[0]
    assert report.ok and "dropout" in repr(report) and "BatchNormalization" in repr(report)
    run("hvdnb.fit(noisy(), x, y, batch_size=4, validation_split=0.2);")
    assert not notes(capsys.readouterr().err)


@pytest.mark.parametrize(
    "data",
    [
        "x, y, 4",
        "(tf.data.Dataset.from_tensor_slices((x, y)).shuffle(40).batch(4),)",
        long("(recipes.Batches(x, y, 4),)"),
        long("(iter([(x[i : i + 4], y[i : i + 4]) for i in range(0, 40, 4)]),)"),
    ],
)
def test_verifying_changes_no_result_and_no_random_state(run, data):
    def result(before, verify):
        return run(f"""
model = noisy()
data = {data}
{before}
history = hvdnb.fit(model, *data, verify={verify}).history
draws = random.random(), np.random.rand(), tf.random.normal([2]).numpy(), keras.random.normal([2]).numpy()
model.get_weights(), [v.numpy() for v in model.optimizer.variables], history, draws
""")

    unverified = result("", False)
    assert_close(result("", True), unverified, 0)
    assert_close(result("assert hvdnb.verify(model, *data).ok", False), unverified, 0)


def test_verifying_leaves_the_slots_that_a_trace_has_made(run):
    def result(verify):
        return run(f"""
model = noisy()
hvdnb.fit(model, x, y, batch_size=4, verify=False)
hvdnb.fit(model, x, y, batch_size=4, verify={verify})
model.get_weights(), [v.numpy() for v in model.optimizer.variables]
""")

    assert_close(result(True), result(False), 0)


def test_it_runs_once_for_a_compiled_model_unless_told(run, capsys):
    def warns(source):
        run(f"{source};")
        return "one process" in capsys.readouterr().err

    assert not warns("model = centred(); hvdnb.fit(model, x, y, verify=False)")
    for call in ("fit(model, x, y", "evaluate(model, x, y", "predict(model, x"):
        assert warns(f"hvdnb.{call}, batch_size=4)")
        assert not warns(f"hvdnb.{call}, batch_size=4)")
        assert warns(f"hvdnb.{call}, batch_size=4, verify=True)")
    assert warns("model.compile('sgd', entropy); hvdnb.fit(model, x, y, batch_size=4)")


def test_a_model_that_cannot_be_verified_still_trains(cluster, run, capsys):
    found = run("""
if r == 0: centred()  # From here on, Keras numbers the layers otherwise on this rank.
model = recipes.classifier(Own(lambda t: t - hvd.allreduce(tf.reduce_mean(t, 0))))
hvdnb.fit(model, x, y, batch_size=4).epoch
""")
    assert found == [[0]] * 2 and "the model calls Horovod itself" in capsys.readouterr().err
    assert_healthy(cluster)
