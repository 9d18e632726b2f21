"""Makes a training program from a seed, and runs it on the workers or with plain Keras."""

import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import keras
import numpy as np
import parts
import scipy.sparse
import tensorflow as tf
from keras import layers

import hvdnb

CLASSES = 4
SPARSE = keras.losses.SparseCategoricalCrossentropy
LOSSES = {
    "numbers": {
        "mse": lambda: "mse",
        "huber": keras.losses.Huber,
        "summed": lambda: keras.losses.Huber(reduction="sum", delta=0.2),
        "weighted mean": lambda: keras.losses.Huber(reduction="mean_with_sample_weight"),
        "own": lambda: parts.per_row,
        "own mean": lambda: parts.per_batch,
        "global batch": lambda: parts.pairwise_of_all,
    },
    "classes": {
        "entropy": SPARSE,
        "ignoring": lambda: SPARSE(ignore_class=1),
        "by name": lambda: "sparse_categorical_crossentropy",
        "weighted mean": lambda: SPARSE(reduction="mean_with_sample_weight"),
    },
    "flags": {
        "entropy": lambda: "binary_crossentropy",
        "focal": keras.losses.BinaryFocalCrossentropy,
    },
}
LOSSES["tags"] = LOSSES["classes"]
LOSSES["both"] = {"each": lambda: {"numbers": "mse", "classes": SPARSE()}}
LOSSES_OF_A_BATCH = {
    "numbers": {"root": lambda: parts.root_of_the_mean, "pairwise": lambda: parts.pairwise},
    "flags": {"dice": keras.losses.Dice},
    "tags": {"own masking": lambda: parts.own_masking},
}
STOCK_METRICS = {
    "numbers": lambda: ["mae", keras.metrics.RootMeanSquaredError()],
    "classes": lambda: [keras.metrics.SparseCategoricalCrossentropy(), "accuracy"],
    "tags": lambda: ["accuracy"],
    "flags": lambda: [keras.metrics.Precision(name="precision"), keras.metrics.AUC(name="auc")],
    "both": lambda: {"numbers": ["mae"], "classes": ["accuracy"]},
}
WHOLE_KINDS = ["arrays", "dataset", "filtered", "generated", "pydataset", "cached", "reordered"]
OWN_KINDS = ["own arrays", "own dataset", "own gathered", "own pydataset", "own generated"]


@dataclass(frozen=True)
class Program:
    seed: int
    workers: int
    rows: int
    batch: int
    epochs: int
    inputs: str
    targets: str
    layers: tuple[str, ...]
    loss: str
    metrics: str
    weights: str
    step: str
    optimizer: str
    callbacks: str
    kind: str
    validates: bool
    execution: str


def draw(seed):
    """About one program in four has a part that depends on the whole batch."""
    dice = random.Random(seed)

    def pick(usual, of_a_batch=(), chance=0.07):
        return dice.choice(list(of_a_batch if of_a_batch and dice.random() < chance else usual))

    inputs = pick(["table", "table", "two", "image", "words", "attended", "sparse", "tagged"])
    targets = (
        "tags" if inputs == "tagged" else pick(["numbers", "numbers", "classes", "flags", "both"])
    )
    hidden = 0 if targets == "tags" else dice.randint(0, 3)
    loss = pick(LOSSES[targets], LOSSES_OF_A_BATCH.get(targets), 0.12)
    weights = pick(["none", "none", "rows", "classes" if targets == "classes" else "none"])
    optimizer = pick(parts.OPTIMIZERS)
    own_metrics = pick(parts.METRICS, parts.METRICS_OF_A_BATCH)
    step = pick(["stock"] * 6 + list(parts.STEPS), parts.STEPS_OF_A_BATCH)
    kinds = ["arrays", "own arrays"] if inputs == "sparse" else WHOLE_KINDS + OWN_KINDS
    # Keras cannot mask a metric that is one number already.
    is_unmaskable = targets == "tags" and own_metrics in ("own mean", "spread")
    metrics = "stock" if targets == "both" or is_unmaskable else pick(["stock", own_metrics])
    return Program(
        seed=seed,
        workers=pick([1, 2, 2, 2, 3, 3, 4]),
        rows=dice.choice([dice.randint(1, 6), dice.randint(7, 40), dice.randint(7, 40), 24]),
        batch=pick([1, 2, 3, 4, 4, 6]),
        epochs=dice.randint(1, 3),
        inputs=inputs,
        targets=targets,
        layers=tuple(pick(parts.LAYERS, parts.LAYERS_OF_A_BATCH, 0.05) for _ in range(hidden)),
        loss=loss,
        # Keras fails on compiled metrics that a step never updates.
        metrics="none" if step == "untracked" else metrics,
        # Keras cannot weigh the rows of a loss that is one number already.
        weights="none"
        if loss in ("own mean", "global batch", "root", "pairwise", "dice", "own masking")
        else weights,
        step=step,
        optimizer=optimizer,
        callbacks="none" if optimizer == "schedule" else pick(["none", *parts.CALLBACKS]),
        kind=pick(kinds),
        validates=dice.random() < 0.4,
        execution=pick(["graph"] * 8 + ["eager", "graph" if inputs == "sparse" else "xla"]),
    )


def make_data(program):
    generator, rows = np.random.default_rng(program.seed), program.rows

    def normal(*shape):
        return generator.normal(size=(rows, *shape)).astype("float32")

    lengths = generator.integers(1, 7, (rows, 1))
    words = (generator.integers(1, 40, (rows, 6)) * (np.arange(6) < lengths)).astype("int32")
    x = {
        "table": normal(4),
        "two": {"a": normal(3), "b": normal(2)},
        "image": normal(4, 4, 2),
        "sparse": normal(9) * (generator.random((rows, 9)) < 0.5).astype("float32"),
    }.get(program.inputs, words)
    classes = generator.integers(0, CLASSES, rows)
    y = {
        "numbers": normal(2),
        "classes": classes,
        "flags": (normal(3) > 0).astype("float32"),
        "tags": words % CLASSES,
        "both": {"numbers": normal(2), "classes": classes},
    }[program.targets]
    if program.weights != "rows":
        return x, y
    return (
        x,
        y,
        generator.uniform(0.2, 2, y.shape if program.targets == "tags" else rows).astype("float32"),
    )


def _encode(kind):
    if kind == "two":
        inputs = {"a": keras.Input((3,), name="a"), "b": keras.Input((2,), name="b")}
        return inputs, layers.Concatenate()(list(inputs.values()))
    if kind == "image":
        inputs = keras.Input((4, 4, 2))
        return inputs, layers.Flatten()(layers.Conv2D(2, 3, activation="tanh")(inputs))
    if kind in ("table", "sparse"):
        inputs = keras.Input((9,), sparse=True) if kind == "sparse" else keras.Input((4,))
        return inputs, layers.Dense(4, "tanh")(inputs)
    inputs = keras.Input((6,), dtype="int32")
    words = layers.Embedding(40, 4, "glorot_uniform", mask_zero=True)(inputs)
    if kind == "attended":
        attended = layers.MultiHeadAttention(1, 2)(words, words)
        return inputs, layers.GlobalAveragePooling1D()(attended)
    return inputs, words if kind == "tagged" else layers.SimpleRNN(4)(words)


def make_model(program, is_reference):
    keras.utils.set_random_seed(program.seed)
    inputs, hidden = _encode(program.inputs)
    for name in program.layers:
        hidden = (parts.LAYERS | parts.LAYERS_OF_A_BATCH)[name](hidden)
    heads = {
        "numbers": lambda: layers.Dense(2, name="numbers")(hidden),
        "classes": lambda: layers.Dense(CLASSES, "softmax", name="classes")(hidden),
        "tags": lambda: layers.Dense(CLASSES, "softmax")(hidden),
        "flags": lambda: layers.Dense(3, "sigmoid")(hidden),
        "both": lambda: {"numbers": heads["numbers"](), "classes": heads["classes"]()},
    }
    cls = (parts.STEPS | parts.STEPS_OF_A_BATCH).get(program.step, keras.Model)
    model = cls(inputs, heads[program.targets]())
    losses = LOSSES[program.targets] | LOSSES_OF_A_BATCH.get(program.targets, {})
    metrics = {"stock": STOCK_METRICS[program.targets]} | parts.METRICS | parts.METRICS_OF_A_BATCH
    # In a graph, Keras counts a ragged batch as one row in each output's own loss.
    is_eager = program.execution == "eager" or (is_reference and program.targets == "both")
    model.compile(
        optimizer=parts.OPTIMIZERS[program.optimizer](),
        loss=losses[program.loss](),
        metrics=metrics[program.metrics]() or None,
        run_eagerly=is_eager,
        jit_compile=program.execution == "xla" and not is_reference,
    )
    return model


def _take(data, rows):
    return tf.nest.map_structure(lambda array: array[rows], data)


def _as_arguments(program, data, size):
    x = scipy.sparse.csr_matrix(data[0]) if program.inputs == "sparse" else data[0]
    return {"x": x, "y": data[1], "batch_size": size} | (
        {"sample_weight": data[2]} if len(data) > 2 else {}
    )


def own_rows(program, rank):
    """The rows that this rank would get of the whole data, so that the global batches stay."""
    rows = np.arange(program.rows)
    return rows[rows // program.batch % program.workers == rank]


def make_input(program, data, rank, folder):
    """The arguments that pass the data as the program's kind."""
    kind, size, rows = program.kind.removeprefix("own "), program.batch, np.arange(program.rows)
    if program.kind in OWN_KINDS:
        rows = own_rows(program, rank)
    elif kind == "reordered":
        rows = np.roll(rows, rank)
    data = _take(data, rows)
    if kind in ("arrays", "reordered"):
        return _as_arguments(program, data, size)
    slices = tf.data.Dataset.from_tensor_slices(data)
    batches = [_take(data, slice(start, start + size)) for start in range(0, len(rows), size)]

    def gathered(index):
        return tf.nest.map_structure(lambda array: tf.gather(array, index), data)

    sources = {
        "dataset": lambda: slices.batch(size),
        "filtered": lambda: slices.filter(lambda *_: True).batch(size),
        "cached": lambda: slices.cache(str(Path(folder) / f"cache{program.seed}")).batch(size),
        "gathered": lambda: tf.data.Dataset.range(len(rows)).map(gathered).batch(size),
        "pydataset": lambda: parts.Batches(batches),
        "generated": lambda: tf.data.Dataset.from_generator(
            lambda: iter(batches), output_signature=slices.batch(size).element_spec
        ),
    }
    return {"x": sources[kind]()}


def _results(program, model, given, fit, evaluate, predict):
    held_out = given["x"]
    if "y" in given:
        held_out = tuple(given[name] for name in ("x", "y", "sample_weight") if name in given)
    history = fit(
        **given,
        epochs=program.epochs,
        verbose=0,
        shuffle=False,
        callbacks=parts.CALLBACKS[program.callbacks](),
        class_weight={0: 2.0, 1: 0.3, 2: 1.0, 3: 1.0} if program.weights == "classes" else None,
        validation_data=held_out if program.validates else None,
    )
    return {
        "weights": model.get_weights(),
        "history": {name: np.array(values, float) for name, values in history.history.items()},
        "evaluation": evaluate(**given, verbose=0, return_dict=True),
        "prediction": predict(given["x"], batch_size=given.get("batch_size"), verbose=0),
    }


def run_alone(program):
    """Plain Keras, at the global batch."""
    model = make_model(program, is_reference=True)
    given = _as_arguments(program, make_data(program), program.batch * program.workers)
    return _results(program, model, given, model.fit, model.evaluate, model.predict)


def run_on_a_worker(program, folder):
    import horovod.tensorflow as hvd

    model = make_model(program, is_reference=False)
    given = make_input(program, make_data(program), hvd.rank(), folder)
    methods = (partial(method, model) for method in (hvdnb.fit, hvdnb.evaluate, hvdnb.predict))
    return _results(program, model, given, *methods)


def expected_on(program, rank, alone):
    """A rank's predictions are those of its own rows, in its own order."""
    rows = np.arange(program.rows)
    if program.kind in OWN_KINDS:
        rows = own_rows(program, rank)
    elif program.kind == "reordered":
        rows = np.roll(rows, rank)
    return alone | {"prediction": _take(alone["prediction"], rows)}
