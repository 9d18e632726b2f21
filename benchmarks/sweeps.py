"""Eight equal trials on one worker and on two, and what a trial and the watch for NaN cost."""

import argparse
import io
import time
from contextlib import redirect_stdout
from statistics import median

from kernel import ratio

import hvdnb
from hvdnb.config.values import format_table

PRELUDE = """
import time, keras, numpy as np
x = np.random.default_rng(0).random((8192, 784), "float32"); y = np.arange(8192) % 10

def train(number):
    model = keras.Sequential([keras.layers.Dense(256, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    hvdnb.fit(model, x, y, batch_size=64, epochs=8)

def timed(number):
    began = time.perf_counter(); train(number)
    return time.perf_counter() - began
"""
WATCH = """
import timeit, tensorflow as tf
from hvdnb.worker.loss_watch import LossWatch
watch, logs = LossWatch(0), {"loss": tf.constant(1.0) + 1}
timeit.timeit(lambda: watch.check(logs, 1, 1), number=100_000) * 10"""


def sweep(cluster: hvdnb.Cluster, function: str, trials: int) -> tuple[float, float]:
    """The seconds of the whole sweep, and the sum of those that its trials have measured."""
    began = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        records = cluster.sweep(eval(f"lambda n: {function}", {}), {"n": range(trials)})
    assert not [record.error for record in records if record.error]
    return time.perf_counter() - began, sum(record.result for record in records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    one, two, beyond, empty = [], [], [], []
    with (
        hvdnb.Cluster(workers=1, gpus="none", cpus="0") as single,
        hvdnb.Cluster(workers=2, gpus="none") as pair,
    ):
        for cluster in single, pair:
            cluster.run(f"{PRELUDE}\ntrain(0)")
        for _ in range(repeats):
            whole, own = sweep(single, "timed(n)", 8)
            one.append(whole)
            beyond.append(1000 * (whole - own) / 8)
            two.append(sweep(pair, "timed(n)", 8)[0])
            empty.append(1000 * sweep(single, "0", 100)[0] / 100)
        (watch,) = single.run(WATCH)
    rows = [
        ("8 trials on one worker, s", f"{median(one):.1f}"),
        ("8 trials on two workers, s", f"{median(two):.1f}"),
        ("times as fast", ratio(one, two)),
        ("a trial that trains, beyond its own work, ms", f"{median(beyond):.0f}"),
        ("an empty trial, ms", f"{median(empty):.1f}"),
        ("looking at a step's loss, µs", f"{watch:.1f}"),
    ]
    print(format_table(rows))


if __name__ == "__main__":
    main()
