"""Of a pipeline that all ranks hold, each decodes only its own rows, and every row counts once."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support import long, notes

from hvdnb.training.data import stateful_functions

pytestmark = pytest.mark.slow

ROWS = 38
PRELUDE = """
import pathlib, random, recipes
Dataset, AUTO = tf.data.Dataset, tf.data.AUTOTUNE
tf.random.set_seed(None); np.random.seed(None)
names = [str(path) for path in sorted(folder.glob('images/*/*.png'), key=lambda p: p.name)]
paths, ids = Dataset.from_tensor_slices(names), Dataset.range(len(names))
records = sorted(map(str, folder.glob('*.tfrecord')))
decoded = tf.Variable(0)
def decode(content):
    with tf.control_dependencies([decoded.assign_add(1)]):
        pixels = tf.reshape(tf.io.decode_png(content, 1), [4])
    return tf.cast(pixels, tf.float32), tf.cast(pixels[0], tf.int64)
def load(path):
    return decode(tf.io.read_file(path))
def in_python(path):
    return decode(tf.numpy_function(lambda p: open(p, 'rb').read(), [path], tf.string))
def jitter(row, label):
    return row + tf.random.uniform([4]), label
def from_directory(**options):
    images = keras.utils.image_dataset_from_directory(
        folder / 'images', image_size=(2, 2), color_mode='grayscale', batch_size=4, verbose=False,
        **options)
    def as_rows(batch, labels):
        with tf.control_dependencies([decoded.assign_add(tf.size(labels))]):
            return tf.reshape(batch, [-1, 4]), tf.cast(batch[:, 0, 0, 0], tf.int64)
    return images.map(as_rows)
class Recorder(recipes.Recorder):
    def train_step(self, batch):
        before = len(self.seen)
        logs = super().train_step(batch)
        self.seen[before:] = [self.seen[before:]] * (len(self.seen) > before)
        return logs
def fit(dataset, *callbacks, model=None, epochs=2, **options):
    model, by_epoch = model or Recorder(), []
    def note(epoch, logs):
        by_epoch.append(model.seen[:]); model.seen.clear()
    callback = keras.callbacks.LambdaCallback(on_epoch_end=note)
    decoded.assign(0)
    callbacks = [callback, *callbacks]
    hvdnb.fit(model, dataset, epochs=epochs, callbacks=callbacks, verify=False, **options)
    return by_epoch, int(decoded)
def alone(dataset, passes=2):
    return [[labels.numpy().tolist() for _, labels in dataset] for _ in range(passes)]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    writers = [tf.io.TFRecordWriter(str(folder / f"{number}.tfrecord")) for number in range(6)]
    for row in range(ROWS):
        path = folder / "images" / "ab"[row % 2] / f"{row:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((2, 2), row, np.uint8)).save(path)
        writers[row % 6].write(path.read_bytes())
    for writer in writers:
        writer.close()
    return folder


@pytest.fixture
def prepared(clusters, folder):
    def prepare(workers=2):
        cluster = clusters(workers)
        cluster.run(f"import pathlib; folder = pathlib.Path({str(folder)!r})\n{PRELUDE}")
        return cluster.run

    return prepare


def in_turn(by_rank):
    """For each epoch, the batches in the order in which the ranks took them."""
    return [
        [own[step] for step in range(max(map(len, epoch))) for own in epoch if step < len(own)]
        for epoch in zip(*by_rank, strict=True)
    ]


def assert_each_row_once(by_rank):
    for batches in in_turn(by_rank):
        assert sorted(row for batch in batches for row in batch) == list(range(ROWS))


def rows_of(epochs):
    return sum(len(batch) for epoch in epochs for batch in epoch)


@pytest.mark.parametrize(
    ("workers", "pipeline"),
    [
        (2, "paths.map(load).batch(4)"),
        (3, "paths.shuffle(9, seed=1).map(load, AUTO).map(jitter).batch(4).prefetch(AUTO)"),
        (2, "paths.map(load).shuffle(99, seed=2).batch(4, drop_remainder=True)"),
        (2, "paths.map(load).batch(4).shuffle(5, seed=3)"),
        (2, "paths.map(load).padded_batch(4).repeat(2).take(15)"),
        (2, "paths.shuffle(50, 4, reshuffle_each_iteration=False).skip(7).map(load).batch(4)"),
        (2, "Dataset.zip((paths.map(load).map(lambda x, _: x), ids)).shuffle(9, seed=5).batch(4)"),
        (2, "Dataset.list_files(names, seed=6).map(load, AUTO, deterministic=True).batch(4)"),
        (2, "from_directory(seed=7)"),
        (2, "tf.data.TFRecordDataset(records).map(decode).batch(4)"),
        (2, "tf.data.TFRecordDataset(records[:1]).shuffle(9, seed=8).map(decode).batch(2)"),
        (2, "paths.filter(lambda p: p != names[3]).shuffle(9, seed=9).map(load).batch(4)"),
        long(4, "from_directory(shuffle=False)"),
    ],
)
def test_the_batches_are_those_of_one_process(prepared, workers, pipeline, capsys):
    run = prepared(workers)
    by_rank, decoded = zip(*run(f"fit({pipeline})"), strict=True)
    assert in_turn(by_rank) == run(f"alone({pipeline})")[0]
    assert list(decoded) == list(map(rows_of, by_rank))
    assert not notes(capsys.readouterr().err)


@pytest.mark.parametrize(
    "arguments",
    [
        "from_directory()",
        "Dataset.list_files(names).map(load, AUTO, deterministic=False).shuffle(9).batch(4)",
        "Dataset.from_tensor_slices(random.Random(r).sample(names, 38)).map(load).batch(4)",
        "paths.shuffle(50, reshuffle_each_iteration=False).map(load).batch(4)",
        "paths.shuffle(9, seed=r).map(load).batch(4)",
        "paths.shuffle(9).map(in_python).batch(4), data='same'",
        "paths.shuffle(9).map(load).ignore_errors().batch(4)",
        "tf.data.TFRecordDataset(records, num_parallel_reads=2).shuffle(9).map(decode).batch(4)",
        "Dataset.list_files(records).interleave(lambda name: tf.data.TFRecordDataset(name)"
        ".map(decode), 2, num_parallel_calls=2, deterministic=False).batch(4)",
        "Dataset.from_tensor_slices(records).interleave(tf.data.TFRecordDataset, 3, "
        "num_parallel_calls=3, deterministic=False).map(decode).batch(4)",
    ],
)
def test_in_any_order_each_row_is_decoded_once_and_counts_once(prepared, arguments, capsys):
    by_rank, decoded = zip(*prepared()(f"fit({arguments})"), strict=True)
    assert_each_row_once(by_rank)
    assert list(decoded) == list(map(rows_of, by_rank))
    assert not notes(capsys.readouterr().err)


@pytest.mark.parametrize(
    "pipeline", ["paths.map(load).batch(4).cache()", "from_directory().cache().shuffle(9)"]
)
def test_a_rank_caches_its_own_rows_for_later_fits(prepared, pipeline):
    run = prepared()
    by_rank, decoded = zip(*run(f"cached = {pipeline}; fit(cached)"), strict=True)
    assert_each_row_once(by_rank)
    assert sum(decoded) == ROWS
    by_rank, decoded = zip(*run("fit(cached)"), strict=True)
    assert_each_row_once(by_rank)
    assert sum(decoded) == 0


def test_a_look_on_one_rank_does_not_part_the_orders_and_a_second_fit_shuffles_on(prepared):
    run = prepared()
    run("dataset = paths.shuffle(50, seed=1).map(load).batch(4)\nif r: alone(dataset)")
    found = [in_turn([own for own, _ in run("fit(dataset)")]) for _ in range(2)]
    assert found[0] + found[1] == run("alone(paths.shuffle(50, seed=1).map(load).batch(4), 4)")[0]


def test_an_endless_pipeline_gives_every_row_in_each_round(prepared):
    endless = "paths.shuffle(50).map(load).batch(4).repeat()"
    by_rank = [own for own, _ in prepared()(f"fit({endless}, steps_per_epoch=5)")]
    assert_each_row_once(by_rank)
    first, second = in_turn(by_rank)
    assert first != second


def test_seeded_augmentation_is_new_for_every_batch(prepared):
    run = prepared()
    run("tf.random.set_seed(0)")
    run("def draw(row, label): return row, tf.random.uniform([], 0, 2**40, tf.int64)")
    for epochs, _ in run("fit(paths.map(load).map(draw).batch(4).shuffle(3), epochs=1)"):
        assert len({number for batch in epochs[0] for number in batch}) == rows_of(epochs)


def test_numbers_that_mean_other_rows_on_each_rank_are_not_split(prepared, capsys):
    run = prepared()
    run("own = random.Random(r).sample(names, len(names))")
    run("def named(i): return load(tf.numpy_function(lambda i: own[i], [i], tf.string))")
    assert_each_row_once([own for own, _ in run("fit(ids.shuffle(9).map(named).batch(4))")])
    assert "rank 0 reads this pipeline for all" in capsys.readouterr().err


def test_a_reader_that_keeps_its_own_place_sees_every_row(prepared):
    run = prepared()
    run("import itertools; stream = itertools.cycle(names)")
    run(
        "def from_stream(i): return load(tf.numpy_function(lambda _: next(stream), [i], tf.string))"
    )
    assert_each_row_once([own for own, _ in run("fit(ids.map(from_stream).batch(4), data='same')")])


def test_which_functions_keep_state():
    counter, stream = tf.Variable(0.0), iter(range(9))
    flip, generator = keras.layers.RandomFlip(), tf.random.Generator.from_seed(0)

    def only_counts(x):
        counter.assign_add(1)
        return x

    def ignoring(x):
        return stream.__next__()

    with_state = [
        lambda x: x + counter.assign_add(1),
        tf.function(lambda x: x + counter.assign_add(1)),
        lambda x: tf.numpy_function(stream.__next__, [], tf.int64),
        lambda x: tf.numpy_function(lambda x: x + next(stream), [x], tf.float32),
        lambda x: tf.py_function(ignoring, [x], tf.int64),
    ]
    without = [
        only_counts,
        flip,
        lambda x: x + counter + generator.normal([]),
        lambda x: tf.numpy_function(np.sqrt, [x], tf.float32),
        lambda x: tf.py_function(lambda x: [x * 2 for _ in "a"], [x], [tf.float32]),
    ]
    images = tf.data.Dataset.from_tensors(tf.ones((2, 2, 1)))
    found = [stateful_functions.has_any(images.map(each)) for each in with_state + without]
    assert found == [True] * len(with_state) + [False] * len(without)


def test_a_pipeline_that_cannot_be_split_is_named_once(prepared, capsys):
    run = prepared()
    run("whole = paths.map(load).filter(lambda x, y: y >= 0).batch(4)")
    assert_each_row_once([own for own, _ in run("fit(whole)")])
    said = capsys.readouterr().err
    assert "every rank reads all of this pipeline" in said and "hvdnb.shard" in said
    run("fit(whole)")
    assert not notes(capsys.readouterr().err)


@pytest.mark.parametrize(
    "pipeline",
    [
        "paths.shuffle(50).map(load).batch(4)",
        "tf.data.TFRecordDataset(records).shuffle(9).map(decode).batch(4)",
    ],
)
def test_a_resumed_epoch_gets_the_rows_that_it_lacks(prepared, pipeline, tmp_path):
    run = prepared()
    run(
        f"options = dict(checkpoint={str(tmp_path)!r}, checkpoint_every='2 steps', epochs=1)\n"
        "def crash(step, logs):\n"
        "    if step == 2: raise KeyError\n"
        "model = Recorder()\n"
        f"try: fit({pipeline}, keras.callbacks.LambdaCallback(on_train_batch_begin=crash),\n"
        "    model=model, **options)\n"
        "except KeyError: before = model.seen[:]"
    )
    assert_each_row_once(run(f"[before + fit({pipeline}, **options)[0][0]]"))


def test_predictions_come_in_the_pipeline_s_order(prepared):
    run = prepared(3)
    run("model = keras.Sequential([keras.Input((4,)), keras.layers.Identity()]); decoded.assign(0)")
    found = run("hvdnb.predict(model, paths.map(load).batch(4))[:, 0].tolist(), int(decoded)")
    assert [own for own, _ in found] == [list(range(ROWS))] * 3
    assert sum(decoded for _, decoded in found) == ROWS


def test_batches_are_read_ahead_in_order_and_errors_arrive(cluster):
    def check():
        from hvdnb.training.data.prefetching import ahead

        def batches():
            yield from ((np.full(2, float(i)), {"a": np.array(["x", "y"])}) for i in range(3))
            raise KeyError("lost")

        found = []
        try:
            found.extend(batch[0] for batch in ahead(batches(), "CPU:0"))
        except KeyError:
            return [(float(each[0]), each.dtype.name) for each in found]

    assert cluster.run(check)[0] == [(0, "float32"), (1, "float32"), (2, "float32")]
