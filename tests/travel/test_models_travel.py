"""A model computes the same function on the other side, or is refused with the cause."""

import importlib
import sys

import keras
import numpy as np
import pytest

import hvdnb
from hvdnb import serialization

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
PRELUDE = """
import keras, numpy as np, tensorflow as tf
from keras import layers
def network(*parts, width=4):
    return keras.Sequential([keras.Input((width,)), *parts])
"""
SCALE = """
import keras
FACTOR = {}
class Scale(keras.layers.Layer):
    def call(self, x): return x * FACTOR
def build_model():
    return keras.Sequential([keras.Input((4,)), Scale()])
"""
GAN = """
class GAN(keras.Model):
    def __init__(self, generator, critic):
        super().__init__()
        self.generator, self.critic = generator, critic
        self.tracker = keras.metrics.Mean(name="error")
    def compile(self, first, second, loss_fn):
        super().compile()
        self.first, self.second, self.loss_fn = first, second, loss_fn
    def call(self, x): return self.critic(self.generator(x))
    def train_step(self, x):
        for optimizer, part in ((self.first, self.generator), (self.second, self.critic)):
            with tf.GradientTape() as tape:
                loss = self.loss_fn(x[:, :1], self(x))
            weights = part.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        self.tracker.update_state(loss)
        return {"error": self.tracker.result()}
gan = GAN(network(layers.Dense(4)), network(layers.Dense(1)))
gan.compile(keras.optimizers.Adam(0.1), keras.optimizers.RMSprop(0.1), keras.losses.MeanSquaredError())
gan(x)
"""
# Each defines `model`, and may set `inputs`.
FUNCTIONS = {
    "lambdas": """
SHIFT = np.arange(4, dtype="float32")
def times(k): return lambda t: t * k
model = network(layers.Lambda(lambda t: tf.nn.l2_normalize(t, 1) + SHIFT), layers.Lambda(times(2.0)), layers.Lambda(times(5.0)))
""",
    "namesakes": """
def leaky(slope):
    def relu(t): return tf.maximum(t, slope * t)
    return relu
model = network(layers.Dense(4, leaky(0.1)), layers.Dense(4, leaky(0.7)))
""",
    "vocabularies": """
words, text = layers.StringLookup(), layers.TextVectorization(output_mode="tf_idf")
words.adapt(["b", "a", "b"]); text.adapt(["a b", "c a", "a"])
source = keras.Input((1,), dtype="string")
model, inputs = keras.Model(source, [words(source), text(source)]), tf.constant([["a"], ["b"], ["z c"]])
""",
    "normalization": """
norm = layers.Normalization(); norm.adapt(x * 3 + 1)
model = network(norm, layers.Dense(2))
""",
}
ONLY_AS_COPIES = {
    "changed_attributes": """
class Scaled(layers.Layer):
    def __init__(self, factor, table):
        super().__init__()
        self.factor, self.table, self.inner = factor, table, {"a": [layers.Dense(4)]}
        self.bias = tf.Variable([1.0, 2, 3, 4])
    def call(self, x): return self.inner["a"][0](x) * self.factor + self.table + self.bias
model = network(Scaled(2.0, np.ones(4, "float32")), layers.Dense(2))
model.layers[0].factor, model.layers[1].activation = 9.0, keras.activations.tanh
""",
    "traced_method": """
class Branch(keras.Model):
    @tf.function
    def call(self, x):
        if tf.reduce_sum(x) > 0:
            return x * 2
        return x * 3
model = Branch()
""",
    "refers_to_itself": """
class Selfish(keras.Model):
    def call(self, x): return model.inner(x) * 2
model = Selfish(); model.inner = layers.Dense(2)
""",
    "bare_layer": "model = network(layers.Dense(4), layers.Dense(3)).layers[1]",
    "shared_and_deep": """
shared, source = network(layers.Dense(4, "tanh")), keras.Input((4,))
keras.Model(other := keras.Input((4,)), shared(other))
y = shared(shared(source))
for _ in range(120):
    y = y + 0.01
model = keras.Model(source, y[:, :2])
""",
    "sequences": """
source = keras.Input((3,), dtype="int32")
y = layers.Bidirectional(layers.GRU(2, return_sequences=True, dropout=0.1))(layers.Embedding(5, 4, mask_zero=True)(source))
y = layers.BatchNormalization()(layers.MultiHeadAttention(2, 2)(y, y))
model, inputs = keras.Model(source, {"y": layers.Dense(2, dtype="mixed_float16")(y)}), tf.constant([[1, 2, 0]])
""",
}
TRAINED = """
def weighted(k):
    def loss(y, p): return k * tf.reduce_mean((y - p) ** 2, -1)
    return loss
class Halving(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, first): self.first = first
    def __call__(self, step): return self.first * 0.5 ** tf.cast(step, tf.float32)
class Clip(keras.constraints.Constraint):
    def __call__(self, w): return tf.clip_by_value(w, -0.4, 0.4)
class Worst(keras.metrics.Mean):
    def update_state(self, y, p, sample_weight=None): super().update_state(tf.reduce_max(y - p))
class Mine(keras.optimizers.AdamW): pass
source = keras.Input((4,))
hidden = layers.Dense(4, trainable=False)(source)
first = layers.Dense(4, kernel_regularizer=lambda w: 0.1 * tf.reduce_sum(w**4), kernel_constraint=Clip())
second = layers.Dense(4, kernel_initializer=lambda shape, dtype=None: tf.ones(shape) / 3)
model = keras.Model(source, [first(hidden), second(hidden)])
optimizer = Mine(Halving(0.1), weight_decay=0.5)
optimizer.exclude_from_weight_decay(var_list=[second.kernel])
model.compile(optimizer, [weighted(1.0), weighted(10.0)], metrics=[[Worst()], ["mae"]])
hvdnb.fit(model, x, [x, x], batch_size=4, verbose=0);
"""


@pytest.fixture
def workers(cluster):
    cluster.push(x=X)
    cluster.run(PRELUDE)
    return cluster


@pytest.fixture(scope="module")
def legacy(private_registry):
    with hvdnb.Cluster(workers=2, legacy_keras=True) as cluster:
        cluster.push(x=X)
        cluster.run(PRELUDE)
        yield cluster


def assert_close(found, expected):
    pairs = zip(keras.tree.flatten(found), keras.tree.flatten(expected), strict=True)
    for one, other in pairs:
        np.testing.assert_allclose(np.asarray(one), np.asarray(other), rtol=1e-4, atol=1e-6)


def assert_round_trip(cluster, source, afterwards=""):
    cluster.run(f"inputs = tf.constant(x)\n{source}\nexpected = model(inputs)\n{afterwards}")
    model, expected = cluster.pull("model"), cluster.pull("expected")
    assert_close(model(cluster.pull("inputs")), expected)
    cluster.push(back={"models": [model]})
    assert_close(cluster.run("back['models'][0](inputs)"), [expected] * 2)


@pytest.mark.parametrize("case", FUNCTIONS | ONLY_AS_COPIES)
def test_a_model_is_the_same_function_there_and_back(workers, case):
    assert_round_trip(workers, (FUNCTIONS | ONLY_AS_COPIES)[case])


@pytest.mark.long
@pytest.mark.parametrize("case", FUNCTIONS)
def test_so_is_a_model_of_keras_2(legacy, case):
    assert_round_trip(legacy, FUNCTIONS[case])


@pytest.mark.parametrize("case", FUNCTIONS)
def test_so_is_a_model_for_another_version_of_keras(workers, case, monkeypatch):
    monkeypatch.setattr(workers._session.runner, "same_keras", False)
    assert_round_trip(workers, FUNCTIONS[case])


def test_a_tensor_that_a_trace_left_in_an_attribute_is_no_obstacle(workers):
    source = """
class Keeping(layers.Layer):
    def call(self, x):
        self.last = x
        return x + self.table
layer = Keeping(); layer.table = np.ones(4, "float32")
model = network(layer)
"""
    assert_round_trip(workers, source, afterwards="model.predict(x, verbose=0);")


def test_a_layer_can_be_adapted_after_it_has_travelled(workers):
    workers.push(text=keras.layers.TextVectorization())
    workers.run("text.adapt(['b a b'])")
    assert workers.pull("text").get_vocabulary() == ["", "[UNK]", "b", "a"]


def test_keras_2_sends_a_bare_layer_and_refuses_one_of_keras_3(legacy):
    assert_round_trip(legacy, ONLY_AS_COPIES["bare_layer"])
    with pytest.raises(hvdnb.HvdnbError, match="Keras 3 object, and the workers run Keras 2"):
        legacy.push(layer=keras.layers.Dense(1))


def test_training_goes_on_alike_after_a_distributed_fit(workers):
    workers.run(TRAINED)
    model = workers.pull("model")
    assert not [name for part in (model, model.optimizer) for name in vars(part) if "hvdnb" in name]
    assert len(model.trainable_weights) == 4
    logs = model.fit(X, [X, X], batch_size=8, shuffle=False, verbose=0).history
    workers.run("h = hvdnb.fit(model, x, [x, x], batch_size=4, shuffle=False, verbose=0)")
    assert_close(model.get_weights(), workers.run("model.get_weights()")[0])
    assert_close(logs["loss"], workers.pull("h.history")["loss"])
    workers.push(model=model)
    workers.run("hvdnb.fit(model, x, [x, x], batch_size=4, verbose=0); hvdnb.check_sync(model)")


def test_a_gan_arrives_with_its_optimizers_and_shares_its_networks(workers):
    workers.run(f"{GAN}\nhvdnb.fit(gan, x, batch_size=4, verbose=0)\nboth = gan, gan.generator")
    gan, generator = workers.pull("both")
    assert generator is gan.generator
    gan.fit(X, batch_size=8, shuffle=False, verbose=0)
    workers.run("hvdnb.fit(gan, x, batch_size=4, shuffle=False, verbose=0);")
    assert_close(gan.get_weights(), workers.run("gan.get_weights()")[0])


def test_a_pulled_model_can_be_saved_cut_and_extended(workers, tmp_path):
    workers.run(ONLY_AS_COPIES["shared_and_deep"].replace("120", "1"))
    model = workers.pull("model")
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), model(X))
    workers.run("model = network(layers.Dense(3), layers.Dense(2))")
    model = workers.pull("model")
    assert_close(keras.Model(model.inputs[0], model.layers[0].output)(X), model.layers[0](X))
    model.add(keras.layers.Dense(5))
    assert model(X).shape == (8, 5) and len(model.weights) == 6


@pytest.fixture
def module(workers, tmp_path, monkeypatch):
    """Writes a module in a folder that both sides import from."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    workers.run("import importlib; importlib.invalidate_caches()")

    def write(text):
        (tmp_path / "travelling.py").write_text(text)
        importlib.invalidate_caches()
        return tmp_path / "travelling.py"

    yield write
    sys.modules.pop("travelling", None)
    workers.run("sys.modules.pop('travelling', None);")


def test_a_modules_class_is_the_receivers_own_only_while_it_is_equal(workers, module):
    module(SCALE.format(2))
    own = importlib.import_module("travelling")
    workers.run("import travelling; model = travelling.build_model()")
    assert type(workers.pull("model").layers[0]) is own.Scale
    workers.run("travelling.FACTOR = 7")
    assert_close(workers.pull("model")(X), X * 7)
    assert_close(own.build_model()(X), X * 2)


def test_a_module_that_the_other_side_cannot_import_travels(workers, module):
    path = module(SCALE.format(3))
    own = importlib.import_module("travelling")
    path.unlink()
    workers.push(build_model=own.build_model)
    workers.run("model = build_model()")
    assert_close(workers.pull("model")(X), X * 3)


def test_a_pushed_function_of_an_edited_module_is_the_notebooks_version(workers, module):
    module(SCALE.format(2))
    workers.run("import travelling")
    module(SCALE.format(70))
    workers.push(build_model=importlib.import_module("travelling").build_model)
    assert_close(workers.run("build_model()(x)"), [X * 70] * 2)


def test_a_pushed_function_sees_the_state_that_its_module_has_on_each_rank(workers, module):
    module("import os\nRANK = os.environ.get('RANK')\ndef which(): return RANK")
    workers.push(which=importlib.import_module("travelling").which)
    assert workers.run("which()") == ["0", "1"]


def test_a_module_that_cannot_be_copied_is_used_only_if_it_computes_the_same(workers, module):
    text = SCALE.format(2).replace("return x * FACTOR", "return LOCK and x * FACTOR")
    module(f"import threading\nLOCK = threading.Lock()\n{text}")
    workers.run("import travelling; model = travelling.build_model()")
    assert_close(workers.pull("model")(X), X * 2)
    workers.run("travelling.FACTOR = 7")
    with pytest.raises(hvdnb.UsageError, match=r"gives other outputs.*module"):
        workers.pull("model")


def test_a_later_version_of_a_registered_class_leaves_earlier_models_alone(workers, tmp_path):
    source = SCALE.replace("class", "@keras.saving.register_keras_serializable('travel')\nclass")
    workers.run(source.format(2) + "model = build_model()")
    first = workers.pull("model")
    first.save(tmp_path / "first.keras")
    workers.run("FACTOR = 7")
    assert_close([workers.pull("model")(X), first(X)], [X * 7, X * 2])
    assert_close(keras.saving.load_model(tmp_path / "first.keras")(X), X * 2)


def test_a_refusal_names_the_attribute_and_a_network_to_pull(workers):
    workers.run(f"{GAN}\nimport threading; gan.guard = threading.Lock()")
    with pytest.raises(hvdnb.UsageError, match=r"%hvd pull gan\.generator") as refusal:
        workers.pull("gan")
    assert "GAN.guard cannot be pickled" in str(refusal.value)
    assert_close(workers.pull("gan.generator")(X), workers.run("gan.generator(x)")[0])


def test_keras_2_refuses_a_gan_with_its_cause_and_keeps_an_optimizers_state(legacy):
    legacy.run(GAN)
    with pytest.raises(hvdnb.HvdnbError, match=r"get_config.*%hvd pull gan\.generator"):
        legacy.pull("gan")
    legacy.run(
        TRAINED.partition("class Halving")[0] + "model = network(layers.Dense(4))\n"
        "model.compile('adam', weighted(3.0)); hvdnb.fit(model, x, x, batch_size=2, verbose=0);"
    )
    model = legacy.pull("model")
    assert int(model.optimizer.iterations) == 2
    assert_close(model.evaluate(X, X, verbose=0), legacy.run("model.evaluate(x, x, verbose=0)")[0])


def test_a_saved_form_that_loses_an_attribute_is_refused():
    class Shifted(keras.layers.Layer):
        shift = (0.0,)

        def call(self, x):
            return x + self.shift[0]

    model = keras.Sequential([keras.Input((4,)), Shifted()])
    model.layers[0].shift = (5.0,)
    with pytest.raises(hvdnb.UsageError, match="gives other outputs"):
        serialization.unpack(serialization.pack({"model": model}, same_keras=False))
