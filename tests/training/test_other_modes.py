"""Keras 2, and TensorFlow's own strategies."""

import json

import keras
import pytest
from recipes import assert_replicas, classifier, data
from support import assert_healthy, listening, long

import hvdnb
from hvdnb import CellError

pytestmark = pytest.mark.slow

PRELUDE = """
import keras, numpy as np, tensorflow as tf
from keras.layers import Dense
r, t, kept = hvd.rank(), tf.ones(2), "kept"
mine = np.arange(64).reshape(-1, 2, 8)[:, r].ravel()
def build(optimizer, *middle, **options):
    model = keras.Sequential([keras.Input((4,)), Dense(6, "tanh", kernel_regularizer="l2"), *middle, Dense(8, "softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    for layer, weights in zip(model.layers[:: len(model.layers) - 1], (start[:2], start[2:])):
        layer.set_weights(weights)
    return model
"""


def started(**options):
    with hvdnb.Cluster(workers=2, **options) as cluster:
        x, y = data(64)
        cluster.push(x=x, y=y, start=classifier().get_weights())
        cluster.run(PRELUDE)
        yield cluster


@pytest.fixture(scope="module")
def legacy(private_registry):
    yield from started(env="TF_USE_LEGACY_KERAS=1", strategy="tf")


@pytest.fixture(scope="module")
def native(private_registry):
    yield from started(strategy="tf")


def alone(*middle, rows=64):
    model = classifier(*middle)
    model.set_weights(
        [
            *classifier().get_weights()[:2],
            *model.get_weights()[2:-2],
            *classifier().get_weights()[2:],
        ]
    )
    model.fit(*(part[:rows] for part in data(64)), batch_size=16, shuffle=False, verbose=0)
    return model


@pytest.mark.parametrize("optimizers", ["keras.optimizers", "tf.keras.optimizers.legacy"])
def test_keras_2_code_with_callbacks(legacy, optimizers, tmp_path):
    found = legacy.run(f"""
import horovod.keras as horovod
assert keras.__name__ == "tf_keras" and Dense is tf.keras.layers.Dense
optimizer = horovod.DistributedOptimizer({optimizers}.SGD(0.1, momentum=0.9))
model = build(optimizer, experimental_run_tf_function=False)
model.fit(x[mine], y[mine], batch_size=8, shuffle=False, callbacks=[
    horovod.callbacks.BroadcastGlobalVariablesCallback(0),
    horovod.callbacks.MetricAverageCallback(),
    horovod.callbacks.LearningRateScheduleCallback(0.1, 1.0),
    keras.callbacks.ModelCheckpoint({str(tmp_path / "model.h5")!r}),
])
model.get_weights(), model.history.history["loss"]
""")
    reference = alone()
    assert_replicas(found, (reference.get_weights(), reference.history.history["loss"]))
    assert (tmp_path / "model.h5").exists()


def test_hvdnbs_own_functions_on_keras_2(legacy, tmp_path, capsys):
    source = f"""
model = build(keras.optimizers.SGD(0.1, momentum=0.9), hvd.SyncBatchNormalization(), jit_compile=True)
hvdnb.fit(model, x[:37], y[:37], batch_size=8, shuffle=False, checkpoint={str(tmp_path)!r})
model.get_weights(), hvdnb.evaluate(model, x, y), hvdnb.predict(model, x[:7])
"""
    reference, (x, y) = alone(keras.layers.BatchNormalization(), rows=37), data(64)
    scores = reference.evaluate(x, y, verbose=0, return_dict=True)
    expected = reference.get_weights(), scores, reference.predict(x[:7], verbose=0)
    assert_replicas(legacy.run(source), expected)
    assert_replicas(legacy.run(source), expected)
    assert "already complete" in capsys.readouterr().out


def test_keras_2_checkpoints_know_their_graph_and_optimizers(legacy, tmp_path, capsys):
    legacy.run("""
class Two(keras.Model):
    def __init__(self, skip):
        super().__init__()
        keras.utils.set_random_seed(0)
        first = keras.Input((4,))
        a = Dense(4, "tanh")(first)
        self.net = keras.Model(first, Dense(4)(a) + (a if skip else first))
        self.held = {"low": keras.optimizers.Adam(0.02), "top": keras.optimizers.Adam(0.01)}
    def call(self, x):
        return self.net(x)
    def train_step(self, x):
        parts = self.net.weights[:2], self.net.weights[2:]
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self(x) ** 2)
        for optimizer, own, part in zip(self.held.values(), tape.gradient(loss, parts), parts):
            optimizer.apply_gradients(zip(own, part))
        return {"loss": loss}
def fit_two(epochs, skip=False, **options):
    model = Two(skip)
    model.compile()
    hvdnb.fit(model, x[:32], batch_size=8, epochs=epochs, shuffle=False, **options)
    return model.get_weights()
""")
    saved = f"checkpoint={str(tmp_path)!r}"
    legacy.run(f"fit_two(1, {saved})")
    with pytest.raises(CellError, match="skip was False and is now True"):
        legacy.run(f"fit_two(2, skip=True, {saved})")
    assert_replicas(legacy.run(f"fit_two(2, {saved})"), legacy.run("fit_two(2)")[0], 0)
    assert "Resuming" in capsys.readouterr().out


def test_keras_2_fits_under_the_strategy(legacy):
    found = legacy.run("""
with strategy.scope():
    model = build(keras.optimizers.SGD(0.1, momentum=0.9))
# At this pace, rank 0 reports its progress more often than rank 1.
slow = keras.callbacks.LambdaCallback(on_batch_begin=lambda batch, logs: __import__("time").sleep(0.3))
model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(16), callbacks=[slow])
model.get_weights()
""")
    assert_replicas(found, alone().get_weights())


def test_tf_config_is_built_from_the_ranks(native):
    first, second = map(json.loads, native.run("import os; os.environ['TF_CONFIG']"))
    assert first["cluster"] == second["cluster"] and len(set(first["cluster"]["worker"])) == 2
    assert {address for _, address, _ in listening(native)} <= {"127.0.0.1", "::1"}
    assert (first["task"]["index"], second["task"]["index"]) == (0, 1)


def test_a_client_that_has_closed_is_still_accepted_as_nccl_needs(native):
    received = native.run("""
import socket
with socket.create_server(("127.0.0.1", 0)) as server:
    with socket.create_connection(server.getsockname()) as client:
        client.sendall(b"hello")
    server.settimeout(5)
    with server.accept()[0] as connection:
        message = connection.recv(5)
message
""")
    assert received == [b"hello"] * 2


def test_the_variable_for_keras_2_counts_as_the_option(legacy):
    assert "run Keras 2" in legacy.status()
    assert legacy.run("keras.Model is tf.keras.Model, keras.__version__[0]") == [(True, "2")] * 2


def test_a_custom_loop_under_the_strategy(native):
    found = native.run("""
with strategy.scope():
    model = build(keras.optimizers.SGD(0.1, momentum=0.9))
    model.optimizer.build(model.trainable_variables)

def step(a, b):
    with tf.GradientTape() as tape:
        losses = keras.losses.sparse_categorical_crossentropy(b, model(a))
        loss = tf.reduce_sum(losses) / 16 + tf.add_n(model.losses) / 2
    model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

run = tf.function(lambda batch: strategy.run(step, batch))
for batch in strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices((x, y)).batch(16)):
    run(batch)
model.get_weights()
""")
    assert_replicas(found, alone().get_weights())
    with pytest.raises(CellError, match=r"hvdnb\.fit.*strategy\.run.*--legacy-keras"):
        native.run("model.fit(x, y)")
    assert_healthy(native)


@pytest.mark.parametrize("wrap", ["", long("tf.function")])
def test_a_rank_left_alone_in_tensorflows_collective_is_freed(native, wrap):
    native.start().run(PRELUDE)
    native.run(
        f"total = {wrap}(lambda: strategy.reduce('SUM', strategy.run(lambda: t), axis=None))"
    )
    with pytest.raises(CellError, match="rank 0: finished"):
        native.run("if r: total()")
    assert_healthy(native)
    with pytest.raises(CellError, match="%hvd restart"):
        native.run("total()")
    native.stop()


@pytest.mark.long
def test_one_worker_mirrors_over_its_devices():
    with hvdnb.Cluster(workers=1) as cluster:
        x, y = data(64)
        cluster.push(x=x, y=y, start=classifier().get_weights())
        found = cluster.run(f"""
import tensorflow as tf
cpu, = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
{PRELUDE}
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = build(keras.optimizers.SGD(0.1, momentum=0.9))
model.fit(x, y, batch_size=16, shuffle=False)
model.get_weights()
""")
    assert_replicas(found, alone().get_weights())
