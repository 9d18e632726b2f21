"""Models and optimizers after a death. One fit's steps are copied out, to compare with."""

import numpy as np
import pytest
from support import long

import hvdnb
from hvdnb import ClusterError

pytestmark = pytest.mark.slow

COMMON = """
import os, pickle, numpy as np, tensorflow as tf, keras
from keras import layers
r = hvd.rank()
x = np.random.default_rng(0).random((96, 4), "float32"); y = x.sum(1, keepdims=True)
doomed = tf.Variable(False)
inputs, loss_function = keras.Input((4,)), keras.losses.MeanSquaredError()
schedule, table = keras.optimizers.schedules.CosineDecay(0.1, 9), layers.StringLookup(vocabulary=["a"])
pipeline = tf.data.Dataset.from_tensor_slices(x).shuffle(9).batch(4)
tensors = [tf.constant(2.0), tf.ragged.constant([["a"], []]), tf.sparse.from_dense([[0, 1]])]
codes = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2]), 0)

@keras.saving.register_keras_serializable("tests")
class Mine(layers.Layer):
    '''Its rank dies in the middle of a step.'''
    def call(self, inputs):
        tf.py_function(lambda now, _: os.kill(os.getpid(), 9) if now else None, [doomed, inputs], [])
        return inputs

noisy = keras.Sequential([keras.Input((4,)), layers.Dense(4, kernel_initializer="ones"), layers.Dropout(0.5, seed=3)])

def make(optimizer=None):
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8), layers.BatchNormalization(), Mine(), layers.Dense(1)])
    model.compile(optimizer or keras.optimizers.AdamW(0.01), "mse")
    return model

def state(*holders):
    return [v.numpy() for each in holders for v in getattr(each, "weights", None) or each.variables]

def whole_step(step, *holders):
    with open(f"{folder}/{r}", "wb") as file:
        pickle.dump(state(*holders), file)
    doomed.assign(step == 5 and r == dead)

def watching(*holders):
    return [keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: whole_step(batch + 1, *holders))]
"""
FIT = """
model = make(); holders = model, model.optimizer
hvdnb.fit(model, x, y, 4, callbacks=watching(*holders), verify=False{})
"""
KERAS_FIT = """
model = make(hvd.DistributedOptimizer(keras.optimizers.Adam())); holders = model, model.optimizer
model.fit(x[r::2], y[r::2], 4, callbacks=watching(*holders))
"""
TWO_UPDATES = """
class Pair(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.mine = layers.Dense(1), layers.Dense(1), Mine()
        self.other = keras.optimizers.Adam()
    def call(self, inputs):
        return self.first(inputs) + self.second(inputs)
    def train_step(self, data):
        for part, optimizer in ((self.first, self.optimizer), (self.second, self.other)):
            with tf.GradientTape() as tape:
                error = self(data[0]) - data[1]
                if part is self.second:
                    error = self.mine(error)
                loss = tf.reduce_mean(error**2)
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"loss": loss}
model = Pair(); model.compile("adam"); holders = model, model.optimizer, model.other
hvdnb.fit(model, x, y, 4, callbacks=watching(*holders), verify=False)
"""
LOOP = """
model = keras.Sequential([keras.Input((4,)), layers.Dense(8), Mine(), layers.Dense(1)])
optimizer = keras.optimizers.AdamW(0.01)
hvd.broadcast_variables(model.variables, 0)
@tf.function
def step(xs, ys):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(xs) - ys) ** 2)
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_weights)
    optimizer.apply(gradients, model.trainable_weights)
for number in range(9):
    step(x[r::2], y[r::2])
    whole_step(number + 1, model, optimizer)
"""


@pytest.fixture(scope="module")
def workers():
    with hvdnb.Cluster(workers=2) as cluster:
        yield cluster


def die_in(workers, source, dead, folder):
    """Returns the survivor's state after its last whole step."""
    workers.start().run("for name in ['model', 'holders', 'optimizer']: globals().pop(name, None)")
    workers.push(dead=dead, folder=str(folder))
    workers.run(COMMON)
    with pytest.raises(ClusterError, match=f"Rank {dead} .*SIGKILL"):
        workers.run(source)
    workers.recover()
    workers.run("doomed = tf.Variable(False)")
    return np.load(folder / str(1 - dead), allow_pickle=True)


def assert_all_equal(found, expected):
    for arrays in found:
        for one, other in zip(arrays, expected, strict=True):
            np.testing.assert_array_equal(one, other)


def test_a_fit_comes_back_at_its_last_whole_step_and_goes_on(workers, tmp_path, capsys):
    dropout = "noisy.compile('sgd', 'mse'); hvdnb.fit(noisy, x, x, verify=False)"
    expected = die_in(workers, dropout + FIT.format(""), 0, tmp_path)
    assert workers.run("int(noisy.layers[1].seed_generator.state[0])") == [3, 1_000_006]
    table = capsys.readouterr().out
    assert "as on rank 1 after step 5" in table and "LOST" not in table
    used = "float(loss_function([0.], [2.])), int(table('a')), len(list(pipeline))"
    assert workers.run(used) == [(4, 1, 24)] * 2
    assert_all_equal(workers.run("state(*holders)"), expected)
    assert (
        workers.run("holders[1] is model.optimizer, type(model.layers[2]) is Mine")
        == [(True, True)] * 2
    )
    workers.run(f"""
hvdnb.fit(model, x, y, 4, verify=False); hvdnb.check_sync(model)
model.save({str(tmp_path / "model.keras")!r})
""")
    assert workers.run(f"len(keras.saving.load_model({str(tmp_path / 'model.keras')!r}).layers)")


@pytest.mark.long
def test_a_loop_of_ones_own_comes_back_at_its_last_whole_step(workers, tmp_path):
    expected = die_in(workers, LOOP, 1, tmp_path)
    assert_all_equal(workers.run("state(model, optimizer)"), expected)


@pytest.mark.parametrize("source", [long(KERAS_FIT), long(TWO_UPDATES)], ids=["keras", "two"])
def test_other_fits_come_back_at_their_last_whole_step(workers, source, tmp_path):
    expected = die_in(workers, source, 1, tmp_path)
    assert_all_equal(workers.run("state(*holders)"), expected)


@pytest.mark.long
def test_a_sharded_optimizer_is_named_as_lost(workers, tmp_path, capsys):
    source = FIT.format(", shard_optimizer=True")
    expected = die_in(workers, source, 1, tmp_path)
    assert "LOST: the state of the optimizer" in capsys.readouterr().out
    weights = workers.run("state(model)")
    assert_all_equal(weights, expected[: len(weights[0])])
    assert workers.run("int(model.optimizer.iterations)") == [0, 0]
    workers.run("hvdnb.fit(model, x, y, 4, verify=False, shard_optimizer=True)")


@pytest.mark.long
def test_a_resize_keeps_training_as_one_process_would(workers, tmp_path, capsys):
    workers.start().push(dead=-1, folder=str(tmp_path))
    workers.run(COMMON)
    workers.run("""
def plain(optimizer):
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8, "relu"), layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model
model, alone = plain(hvd.DistributedOptimizer(keras.optimizers.Adam())), plain("adam")
alone.fit(x, y, 12, epochs=2, shuffle=False)
hvdnb.fit(model, x, y, 6, shuffle=False)
rows = tf.data.Dataset.from_tensor_slices((x, y)).map(lambda a, b: (a + 0, b)).batch(4)
in_python = tf.data.Dataset.range(3).map(lambda i: tf.py_function(abs, [i], tf.int64))
per_rank = plain(keras.optimizers.SGD(0.1 * (r + 1)))
""")
    workers.resize(3)
    table = capsys.readouterr().out
    assert "the pipeline runs Python code" in table
    assert workers.run("'per_rank' in globals()") == [False] * 3
    digests = "hvdnb.worker.context.worker().census.tables[hvd.rank()]['rows'].digest"
    assert workers.run(f"rows; {digests}")[0] is not None  # So it can come through another one.
    workers.run("hvdnb.fit(model, rows, shuffle=False)")
    for found, expected in workers.run("model.get_weights(), alone.get_weights()"):
        for one, other in zip(found, expected, strict=True):
            np.testing.assert_allclose(one, other, atol=1e-5)
    # Its optimizer is still a distributed one.
    workers.run("model.fit(x[hvd.rank()::3], y[hvd.rank()::3]); hvdnb.check_sync(model)")
