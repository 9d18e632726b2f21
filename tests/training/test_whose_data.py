"""The rule for data: the same rows on all ranks, or disjoint parts. Each counts once an epoch."""

import numpy as np
import pytest
from PIL import Image
from recipes import assert_close, classifier, data
from support import assert_healthy, notes

from hvdnb import CellError

pytestmark = pytest.mark.slow

ROWS = list(range(32))
PRELUDE = """
import pathlib, recipes
from sklearn.model_selection import train_test_split
Dataset = tf.data.Dataset
tf.random.set_seed(None); np.random.seed(None)
x, ids = recipes.data(32)[0], np.arange(32)
a, b = x[r::2].copy(), ids[r::2].copy()
slices = Dataset.from_tensor_slices((x, ids))
table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.arange(16), b), 0)
def gathered(i):
    return tf.gather(a, i), tf.gather(b, i)
def looked_up(i):
    row, label = tf.numpy_function(lambda i: (a[i], b[i]), [i], (tf.float32, tf.int64))
    return tf.ensure_shape(row, [4]), tf.ensure_shape(label, [])
def noisy(row, label):
    return row + tf.random.normal([4]), label
def generated(x, ids):
    for start in range(0, len(x), 4):
        yield x[start : start + 4], ids[start : start + 4]
def seen(*args, epochs=2, **options):
    model, by_epoch = recipes.Recorder(), []
    def note(epoch, logs):
        by_epoch.append(model.seen[:]); model.seen.clear()
    callback = keras.callbacks.LambdaCallback(on_epoch_end=note)
    hvdnb.fit(model, *args, epochs=epochs, callbacks=[callback], **options)
    return by_epoch
"""


@pytest.fixture
def run(cluster, tmp_path):
    cluster.run(f"{PRELUDE}\nfolder = pathlib.Path({str(tmp_path)!r})")
    return cluster.run


def assert_each_row_once(by_rank, rows=ROWS):
    for epoch in zip(*by_rank, strict=True):
        assert sorted(row for own in epoch for row in own) == rows


@pytest.mark.parametrize(
    "arguments",
    [
        "recipes.Batches(*hvdnb.shard(x, ids), 4)",
        "recipes.Batches(a, b, 4, shuffles=True)",
        "Dataset.range(16).map(gathered).batch(4)",
        "Dataset.range(16).shuffle(16).map(gathered).batch(4)",
        "Dataset.range(16).shard(1, 0).map(gathered).batch(4)",
        "Dataset.range(16).map(looked_up).batch(4)",
        "Dataset.range(16).map(lambda i: (tf.gather(x, 2 * i + r), 2 * i + r)).batch(4)",
        "Dataset.from_tensor_slices((a, b)).map(noisy).batch(4)",
        "Dataset.from_tensor_slices((a, b)).shuffle(16).repeat().batch(4), steps_per_epoch=4",
        "Dataset.from_tensor_slices((a, b)).cache(str(folder / 'cache')).batch(4)",
        "Dataset.from_tensor_slices((a, b)).shuffle(16).batch(4).prefetch(1)",
        "Dataset.range(16).map(lambda i: (tf.gather(x, table[i]), table[i])).batch(4)",
        "slices.skip(16 * r).take(16).batch(4)",
        "Dataset.from_generator(lambda: zip(a, b), output_signature=slices.element_spec).batch(4)",
        "generated(a, b), epochs=1",
        "a, b, batch_size=4, data='sharded'",
    ],
)
def test_own_parts_count_once(run, arguments, capsys):
    assert_each_row_once(run(f"seen({arguments})"))
    said = capsys.readouterr().err
    assert "32 rows, in the ranks' own parts" in said and "cannot tell" not in said


@pytest.mark.parametrize(
    "arguments",
    [
        "*(part[order] for order in [np.random.permutation(32)] for part in (x, ids)), batch_size=4",
        "Dataset.from_tensor_slices((np.roll(x, r, 0), np.roll(ids, r))).batch(4)",
        "slices.shuffle(32).map(noisy).batch(4)",
        "slices.shuffle(32).repeat().batch(4), steps_per_epoch=4",
        "slices.cache(str(folder / 'cache')).batch(4)",
        "slices.shuffle(32).cache(str(folder / 'cache')).batch(4)",
        "recipes.Batches(x, ids, 4, shuffles=True)",
        "generated(x, ids), epochs=1",
    ],
)
def test_the_same_rows_in_any_order_count_once_without_a_word(run, arguments, capsys):
    assert_each_row_once(run(f"seen({arguments})"))
    said = capsys.readouterr().err
    assert "32 rows" in said and not notes(said)


def test_a_ranks_own_folder_inside_a_map(run, tmp_path):
    for label in ROWS:
        (folder := tmp_path / str(label % 2)).mkdir(exist_ok=True)
        (folder / f"{label // 2}.txt").write_text(str(label))
    found = run("""
def load(name):
    label = tf.strings.to_number(tf.io.read_file(tf.strings.join([f"{folder}/{r}/", name])), tf.int64)
    return tf.ones(4), label
seen(Dataset.from_tensor_slices([f"{n}.txt" for n in range(16)]).map(load).batch(4))
""")
    assert_each_row_once(found)


def test_an_unseeded_image_folder_is_the_same_data(run, tmp_path, capsys):
    for label in range(8):
        (folder := tmp_path / str(label)).mkdir()
        Image.new("L", (2, 2), label).save(folder / "image.png")
    found = run("""
images = keras.utils.image_dataset_from_directory(folder, batch_size=2, image_size=(2, 2))
seen(images.map(lambda x, y: (tf.reshape(x, (-1, 12)), y)))
""")
    assert_each_row_once(found, ROWS[:8])
    assert not notes(capsys.readouterr().err)


def test_parts_are_evaluated_together_and_predicted_apart(run):
    found = run("""
model, part = recipes.classifier(), recipes.Batches(*hvdnb.shard(*recipes.data(32)), 4)
hvdnb.evaluate(model, part), hvdnb.predict(model, part)
""")
    model, (x, y) = classifier(), data(32)
    assert_close(found[1][0], model.evaluate(x, y, return_dict=True, verbose=0))
    assert_close(np.concatenate([rows for _, rows in found]), model.predict(x, verbose=0))


def test_large_arrays_that_differ_in_a_few_rows_are_different(run):
    found = run("""
large = np.ones((20_000, 1000), "float32")
large[7:107] += r
first = keras.Sequential([keras.Input((1000,)), keras.layers.Reshape((1000, 1)), keras.layers.GlobalMaxPooling1D()])
outputs = hvdnb.predict(first, large, batch_size=1000); del large
len(outputs), float(outputs.sum())
""")
    assert found == [(20_000, 20_000), (20_000, 20_100)]


@pytest.mark.parametrize(
    "source",
    [
        "train, held, y, y_held = train_test_split(x, ids, random_state=r)\n"
        "seen(train, y, validation_data=(held, y_held))",
        "train, _, y, _ = train_test_split(x, ids, random_state=r)\n"
        "seen(Dataset.from_tensor_slices((train, y)).shuffle(9).batch(4))",
        "seen(a, b, validation_data=(x[1 - r :: 2], ids[1 - r :: 2]))",
    ],
)
def test_a_split_that_differs_by_rank_is_refused_as_a_leak(cluster, run, source):
    with pytest.raises(CellError, match=r"(?s)leak.*Seed the split"):
        run(source)
    assert_healthy(cluster)


def test_data_overrides_the_rule(run, capsys):
    assert_each_row_once(run("seen(x, ids, data='sharded')"), sorted(ROWS * 2))
    assert_each_row_once(run("seen(a, b, batch_size=4, data='same')"), ROWS[::2])
    assert "rank 0's are used" in capsys.readouterr().err
    with pytest.raises(CellError, match='"sharded" if each holds'):
        run("seen(x, ids, data=(x, ids))")


@pytest.mark.parametrize(
    ("rows", "are_copies"),
    [
        ("scaled(train_test_split(many, random_state=r)[0])", True),
        ("np.roll(many, r, 0) + 1e-6 * r", True),
        ("many + np.random.default_rng(r).normal(0, 0.05, many.shape)", True),
        ("scaled(many[r::2])", False),
        ("np.cumsum(abs(many), 0)[r::2].copy()", False),
    ],
)
def test_near_copies_are_warned_of(run, rows, are_copies, capsys):
    run(f"""
many, scaled = recipes.data(200)[0], lambda rows: (rows - rows.mean(0)) / rows.std(0)
hvdnb.steps({rows});
""")
    assert ("near copy" in capsys.readouterr().err) == are_copies


@pytest.mark.parametrize("seed", ["r", "None"])
def test_predictions_follow_a_ranks_own_fixed_shuffle(run, seed):
    found = run(f"""
model, given = recipes.classifier(), slices.shuffle(32, {seed}, False).batch(4)
hvdnb.predict(model, given), np.concatenate([model(rows) for rows, _ in given])
""")
    for predicted, expected in found:
        assert_close(predicted, expected)


def test_the_same_inputs_with_other_weights_count_once(run, capsys):
    assert_each_row_once(run("seen(x, ids, sample_weight=np.random.rand(32), batch_size=4)"))
    assert "the same inputs, with other labels or weights" in capsys.readouterr().err


def test_rows_that_cannot_tell_ask_for_data(run, capsys):
    run("""
class Augmented(recipes.Batches):
    def __getitem__(self, index):
        rows, labels = super().__getitem__(index)
        return rows + np.random.normal(size=rows.shape), labels
""")
    assert_each_row_once(run("seen(Augmented(x, ids, 4))"))
    assert 'Pass data="same"' in capsys.readouterr().err
    assert_each_row_once(run("seen(Augmented(x, ids, 4), data='same')"))
    assert_each_row_once(run("seen(Augmented(a, b, 4), data='sharded')"))
    assert not notes(capsys.readouterr().err)


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        ("x, 5", 4),
        ("(x, ids)", 1),
        ("a[: 16 - 9 * r], 3", 6),
        ("slices.batch(3)", 6),
        ("slices.filter(lambda x, id: id < 9).batch(2)", 3),
        ("recipes.Batches(a, b, 4)", 4),
    ],
)
def test_steps(run, arguments, steps):
    assert run(f"hvdnb.steps({arguments})") == [steps] * 2
