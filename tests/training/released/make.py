"""Made the checkpoints beside it, with hvdnb 0.1.0 (commit b360a4e) on PYTHONPATH.

Each folder has the last checkpoint of a fit that was broken off, and `expected.npz`: the weights
that the same fit ends with when it is left alone. They stand for what users have on disk, so
never make them again with a later hvdnb.
"""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import hvdnb

FITS = """
import keras, numpy as np, tensorflow as tf
from keras.layers import Add, Dense, Dropout

class TwoParts(keras.Model):
    def __init__(self, activation):
        super().__init__()
        self.parts = [Dense(3, activation), Dense(1)]
        self.optimizers = {"low": keras.optimizers.Adam(0.02), "top": keras.optimizers.Adam(0.01)}

    def get_config(self):
        raise NotImplementedError

    def call(self, x):
        return self.parts[1](self.parts[0](x))

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(batch[0]) - batch[1]) ** 2)
        gradients = tape.gradient(loss, [part.weights for part in self.parts])
        for optimizer, own, part in zip(self.optimizers.values(), gradients, self.parts):
            optimizer.apply(own, part.weights)
        return {"loss": loss}

def released_fit(kind, folder=None, fail_at=None, rewired=False, spoiled=False):
    keras.utils.set_random_seed(7)
    x = np.sin(np.arange(87, dtype="float32")).reshape(29, 3)
    y = x[:, :1] * x[:, 1:2]
    if kind == "subclass":
        model = TwoParts("tanh")
    else:
        first = keras.Input((3,))
        a = Dense(3, "tanh")(first)
        b = Dropout(0.25)(Dense(3)(a))
        model = keras.Model(first, Dense(1)(Add()([b, a if rewired else first])))
    model.compile(keras.optimizers.Adam(0.01), "mse", jit_compile=False)  # XLA drops others.
    given = {"x": x, "y": y, "batch_size": 4}
    if kind == "pipeline":
        given = {"x": tf.data.Dataset.from_tensor_slices((x, y)).shuffle(29, seed=3).batch(4)}
    steps = []

    def after_step(batch, logs):
        steps.append(batch)
        if len(steps) == fail_at and spoiled:
            model.weights[0].assign(model.weights[0] * np.nan)
        elif len(steps) == fail_at:
            raise RuntimeError("broken off")

    callbacks = [
        keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=2, min_delta=9),
        keras.callbacks.EarlyStopping("loss", min_delta=9, patience=4),
        keras.callbacks.LambdaCallback(on_train_batch_end=after_step),
    ]
    if folder:
        given |= {"checkpoint": folder, "checkpoint_every": "3 steps"}
    hvdnb.fit(model, epochs=3 if spoiled else 6, callbacks=callbacks, verbose=0, **given)
    return model.get_weights()
"""


def main():
    here = Path(__file__).parent
    with hvdnb.Cluster(workers=2) as cluster, tempfile.TemporaryDirectory() as scratch:
        cluster.run("import hvdnb" + FITS)
        for kind in ("arrays", "pipeline", "subclass"):
            with suppress(hvdnb.CellError):
                cluster.run(f"released_fit({kind!r}, '{scratch}/{kind}', fail_at=11)")
            last = max(Path(scratch, kind).iterdir())
            shutil.copytree(last, here / kind / last.name)
            np.savez(here / kind / "expected.npz", *cluster.run(f"released_fit({kind!r})")[0])
        # What the fit on arrays leaves after that checkpoint if its last step makes a weight NaN.
        cluster.run(f"released_fit('arrays', '{scratch}/nan', fail_at=12, spoiled=True)")
        last = max(Path(scratch, "nan").iterdir())
        shutil.copytree(last, here / "nan" / last.name)


if __name__ == "__main__":
    main()
