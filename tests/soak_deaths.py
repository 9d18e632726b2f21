"""Kills and resizes workers at random, and checks each recovery: `python tests/soak_deaths.py [N]`.

Every rank writes its model to a file after each step, which is what a recovery has to equal.
The memory limit needs root.
"""

import contextlib
import io
import pickle
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from testbed.memory_limit import limited_group

import hvdnb

DEATHS = "SIGKILL", "segfault", "memory limit"
SETUP = """
import ctypes, os, pickle, threading, numpy as np, keras
x = np.random.default_rng(0).random((4096, 8), "float32"); y = x.sum(1, keepdims=True)
layers = [keras.Input((8,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(1)]
model = keras.Sequential(layers); model.compile(keras.optimizers.AdamW(), "mse")

def state():
    return [variable.numpy() for variable in [*model.weights, *model.optimizer.variables]]

def die(how):
    if how == "segfault":
        ctypes.string_at(0)
    elif how == "memory limit":
        with open(limited, "w") as members:
            members.write(str(os.getpid()))
        np.ones(10**9)
    else:
        os.kill(os.getpid(), 9)

class Witness(keras.callbacks.Callback):
    def __init__(self, victim=None, how="", delay=0):
        self.plan = victim, how, delay
    def on_train_batch_end(self, batch, logs=None):
        with open(f"{folder}/{int(model.optimizer.iterations)}-{hvd.rank()}", "wb") as file:
            pickle.dump(state(), file)
        victim, how, delay = self.plan
        if batch == 2 and hvd.rank() == victim:
            self.plan = None, "", 0
            threading.Timer(delay, die, [how]).start()

hvdnb.fit(model, x[:64], y[:64], 8, callbacks=[Witness()], verbose=0)
"""


def soak(events, seed=0):
    """Returns the seconds that each recovery or resize took."""
    chance, seconds = random.Random(seed), []
    with (
        tempfile.TemporaryDirectory() as folder,
        limited_group() as limited,
        hvdnb.Cluster(workers=2) as cluster,
    ):
        cluster.push(folder=folder, limited=str(limited))
        cluster.run(SETUP)
        for _ in range(events):
            kind = chance.choice(["in a fit", "in a fit", "outside", "resize"])
            victim, how = chance.randrange(cluster.size), chance.choice(DEATHS)
            event = kind if kind == "resize" else f"{how} of rank {victim}, {kind}"
            print(f"{cluster.size} ranks: {event}", flush=True)
            if kind != "resize":
                witness = f"Witness({victim}, {how!r}, {chance.random() / 20})"
                source = {
                    "in a fit": f"hvdnb.fit(model, x, y, 8, 999, callbacks=[{witness}], verbose=0)",
                    "outside": f"if hvd.rank() == {victim}: die({how!r})\nhvd.allreduce(1.0)",
                }[kind]
                with contextlib.suppress(hvdnb.ClusterError):
                    cluster.run(source)
                assert not cluster.running
            began = time.monotonic()
            with contextlib.redirect_stdout(io.StringIO()) as table:
                if kind == "resize":
                    cluster.resize(chance.choice([n for n in (2, 3, 4) if n != cluster.size]))
                else:
                    cluster.recover()
            seconds.append(time.monotonic() - began)
            assert "LOST" not in table.getvalue(), table.getvalue()
            check(cluster, folder)
    return seconds


def check(cluster, folder):
    """No survivor has finished a later step, and a rank has had just these values."""
    found = cluster.run("int(model.optimizer.iterations), state()")
    step = found[0][0]
    assert len(list(Path(folder).glob(f"{step + 1}-*"))) <= 1  # That of the rank that died.
    whole = max(Path(folder).glob(f"{step}-*"), key=lambda path: path.stat().st_size)
    for _, arrays in found:
        for one, other in zip(arrays, pickle.loads(whole.read_bytes()), strict=True):
            np.testing.assert_array_equal(one, other)
    for path in set(Path(folder).iterdir()) - {whole}:
        path.unlink()


if __name__ == "__main__":
    taken = soak(int(sys.argv[1]) if sys.argv[1:] else 100)
    print(
        f"{len(taken)} deaths and resizes, each back at its last whole step. A recovery took "
        f"{statistics.median(taken):.1f} s at the median, and {max(taken):.1f} s at most."
    )
