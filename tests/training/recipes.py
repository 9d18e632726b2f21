"""Models and data that the tests build alike on the workers and, for reference, in one process."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

OPTIMIZERS = {
    "momentum": lambda: keras.optimizers.SGD(0.1, momentum=0.9),
    "clipped adam": lambda: keras.optimizers.Adam(0.01, clipnorm=0.05),
    "nesterov": lambda: keras.optimizers.SGD(0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
}


def data(rows, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(rows, 4)).astype("float32"), random.integers(0, 8, rows)


def classifier(*middle, optimizer="momentum", wrap=lambda optimizer: optimizer, seed=1, **options):
    keras.utils.set_random_seed(seed)
    hidden = layers.Dense(6, "tanh", kernel_regularizer="l2")
    model = keras.Sequential([keras.Input((4,)), hidden, *middle, layers.Dense(8, "softmax")])
    options = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]} | options
    model.compile(wrap(OPTIMIZERS[optimizer]()), **options)
    return model


def two_headed():
    keras.utils.set_random_seed(2)
    a, b = keras.Input((4,), name="a"), keras.Input((1,), name="b")
    joined = layers.Concatenate()([a, b])
    outputs = {
        "kind": layers.Dense(8, "softmax", name="kind")(joined),
        "odd": layers.Dense(1, "sigmoid", name="odd")(joined),
    }
    model = keras.Model({"a": a, "b": b}, outputs)
    model.compile(
        OPTIMIZERS["momentum"](),
        {"kind": "sparse_categorical_crossentropy", "odd": "binary_crossentropy"},
        weighted_metrics={
            "kind": ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(5, name="top5")],
            "odd": [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision")],
        },
    )
    return model


def two_headed_data(rows):
    x, y = data(rows)
    weights = np.linspace(0.5, 2, rows)
    return {"a": x, "b": x[:, :1] ** 2}, {"kind": y, "odd": (y % 2)[:, None]}, weights


def tagger(wrap=lambda optimizer: optimizer):
    """Has sparse gradients, and a loss that divides by the number of unmasked words."""
    keras.utils.set_random_seed(3)
    words = layers.Embedding(9, 3, mask_zero=True)
    model = keras.Sequential([keras.Input((5,), dtype="int32"), words, layers.Dense(8, "softmax")])
    model.compile(wrap(keras.optimizers.SGD(0.5)), "sparse_categorical_crossentropy")
    return model


def sentences(rows):
    random = np.random.default_rng(4)
    words = random.integers(1, 9, (rows, 5)) * (np.arange(5) <= random.integers(0, 5, (rows, 1)))
    return words, words % 8


class Preprocessing(keras.Model):
    """Takes raw pixels in its methods, as keras-hub's tasks do."""

    def fit(self, x, y, **options):
        return super().fit(x / 255, y, **options)

    def evaluate(self, x, y, **options):
        return super().evaluate(x / 255, y, **options)

    def predict(self, x, **options):
        return super().predict(x / 255, **options)


def preprocessing():
    inner = classifier()
    model = Preprocessing(inner.inputs[0], inner.outputs[0])
    model.compile(OPTIMIZERS["momentum"](), "sparse_categorical_crossentropy")
    return model


class SparseProduct(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 8), "glorot_uniform")

    def call(self, x):
        return tf.nn.softmax(tf.sparse.sparse_dense_matmul(x, self.kernel))


def on_sparse_rows():
    keras.utils.set_random_seed(5)
    model = keras.Sequential([keras.Input((4,), sparse=True), SparseProduct()])
    model.compile(OPTIMIZERS["momentum"](), "sparse_categorical_crossentropy")
    return model


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, size, shuffles=False, **options):
        super().__init__(**options)
        self.x, self.y, self.size, self.shuffles = x, y, size, shuffles
        self.order = np.arange(len(x))
        self.on_epoch_end()

    def __len__(self):
        return -(-len(self.x) // self.size)

    def __getitem__(self, index):
        rows = self.order[index * self.size : (index + 1) * self.size]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        if self.shuffles:
            self.order = np.random.default_rng().permutation(len(self.x))


def as_kind(kind, x, y, size, folder):
    """The arguments that pass the data as this kind, in batches of `size`."""
    slices = tf.data.Dataset.from_tensor_slices((x, y))
    if kind == "arrays":
        return {"x": x, "y": y, "batch_size": size}
    if kind == "memmap":
        return {"x": np.load(folder / "x.npy", mmap_mode="r"), "y": y, "batch_size": size}
    if kind == "records":
        return {"x": sorted(folder.glob("*.tfrecord")), "parse": parse, "batch_size": size}
    sources = {
        "dataset": lambda: slices.batch(size),
        "unknown length": lambda: slices.filter(lambda x, y: y >= 0).batch(size),
        "generated": lambda: tf.data.Dataset.from_generator(
            lambda: zip(x, y, strict=True), output_signature=slices.element_spec
        ).batch(size),
        "pydataset": lambda: Batches(x, y, size, workers=2),
    }
    return {"x": sources[kind]()}


def save_as_files(x, y, folder):
    np.save(folder / "x.npy", x)
    for number, rows in enumerate(np.array_split(np.arange(len(x)), 3)):
        with tf.io.TFRecordWriter(str(folder / f"{number}.tfrecord")) as writer:
            for row in rows:
                writer.write(np.append(x[row], y[row]).astype("float32").tobytes())


def parse(record):
    values = tf.ensure_shape(tf.io.decode_raw(record, tf.float32), [5])
    return values[:4], tf.cast(values[4], tf.int64)


class Recorder(keras.Model):
    """Notes the labels of the rows that it is trained on."""

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1)
        self.compile("sgd", "mse", run_eagerly=True)
        vars(self)["seen"] = []

    def call(self, x):
        return self.dense(x)

    def train_step(self, batch):
        from hvdnb.training.step.tracing import current_share

        if current_share() > 0:
            self.seen.extend(batch[1].numpy().tolist())
        return super().train_step((batch[0], 0 * batch[1]))


def assert_close(found, expected, tolerance=1e-5):
    tf.nest.assert_same_structure(found, expected)
    for a, b in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance)


def assert_replicas(by_rank, expected, tolerance=1e-5):
    """Bit-identical on all ranks, and close to the one-process result."""
    for replica in by_rank[1:]:
        assert_close(replica, by_rank[0], 0)
    assert_close(by_rank[0], expected, tolerance)
