import subprocess
import sys

import numpy as np
import pytest
import recipes
from PIL import Image
from recipes import assert_close, assert_replicas, data
from support import assert_healthy

from hvdnb import CellError

pytestmark = pytest.mark.slow

PRELUDE = """
import recipes
x, ids = recipes.data(23)[0], np.arange(23)
slices = tf.data.Dataset.from_tensor_slices((x, ids))
def seen(*args, **options):
    model, epochs = recipes.Recorder(), []
    def note(epoch, logs):
        epochs.append(model.seen[:]); model.seen.clear()
    hvdnb.fit(model, *args, epochs=2, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=note)], **options)
    return epochs
"""


@pytest.fixture
def run(clusters):
    cluster = clusters(3)
    cluster.run(PRELUDE)
    return cluster.run


def by_epoch(by_rank):
    return [sorted(row for epochs in by_rank for row in epochs[epoch]) for epoch in range(2)]


@pytest.mark.parametrize(
    "arguments",
    [
        "x, ids, batch_size=2",
        "slices.shuffle(23, seed=r + 1).batch(2)",
        "recipes.Batches(x, ids, 2)",
        "recipes.Batches(x, ids, 2, shuffles=True)",
        "sorted(folder.glob('*.tfrecord')), parse=recipes.parse, batch_size=2",
    ],
)
def test_shuffling_is_global_differs_by_epoch_and_misses_nothing(run, arguments, tmp_path):
    recipes.save_as_files(data(23)[0], np.arange(23), tmp_path)
    found = run(
        f"import pathlib; folder = pathlib.Path({str(tmp_path)!r})\n"
        f"keras.utils.set_random_seed(0); seen({arguments})"
    )
    assert by_epoch(found) == [list(range(23))] * 2
    assert any(set(first) != set(second) for first, second in found)


@pytest.mark.parametrize(
    ("arguments", "noted"),
    [
        ("x[r::3], ids[r::3], batch_size=2", True),
        ("x[:23 * (r == 1)], ids[:23 * (r == 1)]", True),
        ("tf.data.Dataset.from_tensor_slices((x[r::3], ids[r::3])).batch(2)", True),
        ("slices.filter(lambda x, id: id % 3 == r).batch(2)", True),
        ("hvdnb.shard(slices).shuffle(9).batch(2)", False),
        ("hvdnb.shard(slices.shuffle(23, seed=5)).batch(2)", False),
        ("slices.shuffle(23, seed=5).shard(3, r).batch(2)", False),
        ("slices.shard(3, r).shuffle(9).shard(1, 0).batch(2)", False),
        (
            "hvdnb.shard(tf.data.Dataset.sample_from_datasets([slices.take(9), slices.skip(9)], seed=5)).batch(2)",
            False,
        ),
    ],
)
def test_ranks_that_pass_their_own_parts_lose_no_rows(run, arguments, noted, capsys):
    assert by_epoch(run(f"seen({arguments})")) == [list(range(23))] * 2
    assert ("hold different data" in capsys.readouterr().err) == noted


def test_an_unseeded_shuffle_before_the_shard_is_refused_and_under_keras_noted(run, capsys):
    run("tf.random.set_seed(None); parts = slices.shuffle(23).shard(3, r).batch(8)")
    with pytest.raises(CellError, match="Shard before you shuffle"):
        run("seen(parts)")
    capsys.readouterr()
    run("recipes.classifier().predict(parts, verbose=0);")
    assert "Shard before you shuffle" in capsys.readouterr().err


def test_dropout_differs_by_rank_and_a_seed_reproduces_the_run(run):
    source = """
keras.utils.set_random_seed(7)
dropout = keras.layers.Dropout(0.5)
model = recipes.classifier(dropout, keras.layers.BatchNormalization())
hvdnb.fit(model, *recipes.data(37), batch_size=4, epochs=2)
model.get_weights(), dropout(tf.ones(64), training=True).numpy().tobytes()
"""
    first, again = run(source), run(source)
    assert_replicas([weights for weights, _ in first + again], first[0][0], 0)
    assert len({mask for _, mask in first}) == 3


def test_shard(run):
    parts = run("hvdnb.shard({'x': x, 'ids': ids})['ids'].tolist(), hvdnb.shard(list('abcd'))")
    assert [row for rows, _ in parts for row in rows] == list(range(23))
    assert [letters for _, letters in parts] == [["a", "b"], ["c"], ["d"]]
    assert run("[len(part) for part in hvdnb.shard(x, ids, even=True)]") == [[8, 8]] * 3
    assert run("len(list(hvdnb.shard(slices, even=True)))") == [8] * 3


def test_once_runs_once_and_its_failure_reaches_all_ranks(run, tmp_path):
    log = str(tmp_path / "calls")
    for per in ("node", "cluster"):
        found = run(f"hvdnb.once(lambda: (print(r, file=open({log!r}, 'a')), r + 5)[1], {per!r})")
        assert found == [5] * 3
    assert (tmp_path / "calls").read_text() == "0\n0\n"
    source = "try: hvdnb.once(lambda: open('/no/such'))\nexcept OSError as error: caught = error.errno\ncaught"
    assert run(source) == [2] * 3


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("hvdnb.fit(recipes.classifier(), x, ids[:5])", "same number"),
        ("hvdnb.fit(recipes.classifier(), x[:0], ids[:0])", "no rows"),
        ("hvdnb.fit(recipes.classifier(), x, ids, batch_size=0)", "batch_size"),
        ("hvdnb.fit(recipes.classifier(), slices.batch(2).repeat())", "steps_per_epoch"),
        ("hvdnb.fit(recipes.classifier(), slices.batch(2), ids)", "Leave out y"),
        ("hvdnb.fit(recipes.classifier(), slices, validation_split=0.1)", "validation_data"),
        ("hvdnb.fit(keras.Sequential(), x, ids)", "model.compile"),
        ("hvdnb.fit(x, ids)", "first argument"),
        (
            "hvdnb.fit(recipes.classifier(*[keras.layers.Dense(2)] * (r > 0)), x, ids)",
            "different model",
        ),
        ("hvdnb.shard(slices.shuffle(9, seed=r + 1))", "Shard before you shuffle"),
        (
            "hvdnb.fit(recipes.classifier(), slices.shuffle(9, seed=r + 1).shard(3, r).batch(2))",
            "Shard before you shuffle",
        ),
        ("hvd.allreduce(np.ones(r + 1))", "same shape on every rank"),
        (
            "hvdnb.fit(recipes.classifier(wrap=lambda _: keras.optimizers.SGD("
            "keras.optimizers.schedules.CosineDecay(0.1, 9))), x, ids, warmup_epochs=1)",
            "into that schedule",
        ),
        ("hvdnb.once(3)", "takes a function"),
    ],
)
def test_bad_input_names_the_remedy(clusters, run, source, words):
    with pytest.raises(CellError, match=words):
        run(source)
    assert_healthy(clusters(3))


def test_converted_images_train_and_each_rank_reads_its_own_files(cluster, tmp_path):
    for label, colour in enumerate(["black", "white"]):
        (folder := tmp_path / "images" / colour).mkdir(parents=True)
        for number in range(9 + label):
            Image.new("RGB", (12, 10), colour).save(folder / f"{number}.jpg")
    records = str(tmp_path / "records")
    convert = ["tfrecords", tmp_path / "images", records, "--shards", "3", "--jobs", "1"]
    subprocess.run([sys.executable, "-m", "hvdnb", *convert], check=True)
    found = cluster.run(f"""
keras.utils.set_random_seed(0)
layers = keras.layers
model = keras.Sequential(
    [keras.Input((4, 4, 3)), layers.Rescaling(1 / 128, -1), layers.Flatten(), layers.Dense(2, "softmax")]
)
model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy", metrics=["accuracy"])
history = hvdnb.fit(model, {records!r}, batch_size=4, epochs=2, validation_data={records!r})
own = hvdnb.read_tfrecords({records!r}, image_size=(4, 4))
scores = hvdnb.evaluate(model, own.batch(4))
len(list(own)), scores["loss"], history.history["val_loss"][-1], scores["accuracy"]
""")
    assert sum(count for count, *_ in found) == 19
    assert_close(found[0][1:], (found[1][2], found[1][1], 1.0))
