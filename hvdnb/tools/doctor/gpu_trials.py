"""`hvdnb doctor --gpu`: trains on workers of its own, and tries the faults they must survive."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdnb.client.cluster import Cluster
from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import CellError, HvdnbError, Interrupted, UsageError
from hvdnb.launchers.choice import choose_launcher
from hvdnb.placement.gpus import visible_gpus
from hvdnb.tools.doctor.finding import Finding

_SEND = "Please report this, with the file from `hvdnb doctor --gpu --report FILE`."
_TRIAL_SECONDS = 300

_PREPARE = """
import keras, numpy as np, tensorflow as tf
kept = tf.Variable([1.0, 2.0])
is_last = hvd.rank() == hvd.size() - 1
gpus = tf.config.get_visible_devices("GPU")
tf.config.experimental.get_device_details(gpus[0]).get("device_name", "a GPU") if gpus else None
"""
_SUM = """
parts = hvd.grouped_allreduce([kept * (hvd.rank() + 1.0), kept * 2.0], op=hvd.Sum)
total = hvd.size() * (hvd.size() + 1) / 2
assert np.allclose(parts, [[total, 2 * total], [2 * hvd.size(), 4 * hvd.size()]]), parts
"""
_FIT = """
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
_RAISE = """
if is_last:
    raise ZeroDivisionError
hvd.allreduce(kept)
"""
_LOOP = """
large = tf.ones(2**22)
while True:
    hvd.allreduce(large)
"""
# With its memory full, the last rank agrees to a gather and then has no room for the result.
_OUT_OF_MEMORY = """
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


def examine_gpus(like: Cluster | None) -> list[Finding]:
    """With the options of `like`, whose own workers and variables are left alone."""
    spec = like._spec if like else ClusterSpec()
    options: dict[str, Any] = vars(spec) | {"name": None, "keep": False, "framework": None}
    if not choose_launcher(spec, Path()).is_remote and not like:
        gpus = len(visible_gpus()[0])
        if gpus == 0:
            remedy = "Run it where `nvidia-smi` lists one, or as `%hvd doctor --gpu` after a start."
            return [Finding("gpu start", "problem", "No GPU is visible here.", remedy)]
        if gpus == 1:  # A fault on one rank needs another to survive it.
            options["per_gpu"] = 2
    try:
        with Cluster(**options) as cluster:
            return list(trials(cluster))
    except HvdnbError as error:
        return [Finding("gpu start", "problem", str(error), _SEND)]


def trials(cluster: Cluster) -> Iterator[Finding]:
    cards = cluster.run(_PREPARE)
    notes = {note for info in cluster._started().connection.workers for note in info.notes}
    names = ", ".join(dict.fromkeys(card or "CPUs" for card in cards))
    detail = "\n".join([f"{cluster.size} workers compute on {names}.", *sorted(notes)])
    if all(cards):
        yield Finding("gpu start", "ok", detail)
    else:
        yield Finding("gpu start", "problem", detail, "The findings above may name the cause.")
    steps: list[tuple[str, str, Callable[[], object]]] = [
        ("gpu sums", "A grouped allreduce is right.", lambda: None),
        ("gpu fit", "A fit gives the weights of one process.", lambda: cluster.run(_FIT)),
        ("gpu error", "An error on one rank costs no variable.", lambda: _fail(cluster, _RAISE)),
        ("gpu stop", "An interrupt costs no variable.", lambda: _interrupt(cluster)),
        (
            "gpu memory",
            "Running out of memory on one rank costs no variable.",
            lambda: _fail(cluster, _OUT_OF_MEMORY),
        ),
    ]
    for check, claim, trial in steps:
        began = time.monotonic()
        deadline = threading.Timer(_TRIAL_SECONDS, cluster.interrupt)
        deadline.start()
        try:
            trial()
            cluster.run(_SUM)
        except (HvdnbError, Interrupted) as error:
            if isinstance(error, Interrupted) and deadline.is_alive():
                raise  # The user's own.
            yield Finding(check, "problem", f"This does not hold: {claim}\n{error}", _SEND)
            return
        finally:
            deadline.cancel()
        yield Finding(check, "ok", claim, figures={"seconds": time.monotonic() - began})


def _fail(cluster: Cluster, code: str) -> None:
    with suppress(CellError):
        cluster.run(code)
        raise UsageError("The cell was meant to fail, and did not.")


def _interrupt(cluster: Cluster) -> None:
    cluster.run(_LOOP, background=True)
    time.sleep(2)
    cluster.interrupt()
    with suppress(Interrupted):
        cluster.wait()
