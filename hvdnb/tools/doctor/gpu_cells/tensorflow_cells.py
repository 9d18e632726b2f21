"""The trials with TensorFlow and Horovod."""

PREPARE = """
import keras, numpy as np, tensorflow as tf
kept = tf.Variable([1.0, 2.0])
is_last = hvd.rank() == hvd.size() - 1
gpus = tf.config.get_visible_devices("GPU")
tf.config.experimental.get_device_details(gpus[0]).get("device_name", "a GPU") if gpus else None
"""
SUM = """
parts = hvd.grouped_allreduce([kept * (hvd.rank() + 1.0), kept * 2.0], op=hvd.Sum)
total = hvd.size() * (hvd.size() + 1) / 2
assert np.allclose(parts, [[total, 2 * total], [2 * hvd.size(), 4 * hvd.size()]]), parts
"""
FIT = """
tf.config.experimental.enable_tensor_float_32_execution(False)
rows = np.random.default_rng(0)
x, y = rows.integers(0, 20, (256, 6)), rows.normal(size=(256, 1)).astype("float32")

def make():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((6,), dtype="int64"), layers.Embedding(20, 8), layers.Flatten()]
        + [layers.Dense(16, "tanh"), layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse")
    return model

together, alone = make(), make()
hvdnb.fit(together, x, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
hvdnb.check_sync(together)
for start in [*range(0, len(x), 8 * hvd.size())] * 2:
    alone.train_on_batch(x[start : start + 8 * hvd.size()], y[start : start + 8 * hvd.size()])
for own, expected in zip(together.get_weights(), alone.get_weights()):
    np.testing.assert_allclose(own, expected, atol=1e-4)
"""
RAISE = """
if is_last:
    raise ZeroDivisionError
hvd.allreduce(kept)
"""
LOOP = """
large = tf.ones(2**22)
while True:
    hvd.allreduce(large)
"""
# With its memory full, the last rank agrees to a gather and then has no room for the result.
OUT_OF_MEMORY = """
def overflow():
    part, held, piece = tf.ones(2**26 if gpus else 1), [], 2**26 if gpus else 2**48
    try:
        while is_last:
            held.append(tf.ones(piece))
    except tf.errors.ResourceExhaustedError:
        pass
    try:
        hvd.allgather(part)
        if is_last:
            tf.ones(piece)
        hvd.allreduce(kept)
    finally:
        held.clear()

overflow()
"""
