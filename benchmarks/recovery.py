"""How long a recovery of 200 MB takes beside a start, and what being ready for one costs."""

import argparse
import io
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from statistics import median

from kernel import ratio

import hvdnb
from hvdnb.config.values import format_table

# 100 MB of data, and 100 MB of weights with Adam's state.
STATE = """
import os, keras, numpy as np
x = np.random.default_rng(0).random((12_207, 2048), "float32")
layers = [keras.layers.Dense(2048), keras.layers.Dense(2048)]
model = keras.Sequential([keras.Input((2048,)), *layers]); model.compile("adam", "mse")
hvdnb.fit(model, x[:64], x[:64], 16, verbose=0)
"""
# Short steps with batch statistics, which are kept at every step.
SMALL_MODEL = """
layers = [make() for _ in range(8) for make in (
    lambda: keras.layers.Dense(64), keras.layers.BatchNormalization)]
small = keras.Sequential([keras.Input((64,)), *layers]); small.compile("sgd", "mse")
rows = x[:, :64].copy()
"""
CELLS = {
    "a cell that names nothing": "pass",
    "a cell that names the 200 MB": "model.built, len(x)",
    "a fit with batch statistics": "history = hvdnb.fit(small, rows, rows, 16, 3, verbose=0)",
}


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        action()
    return time.perf_counter() - began


def kill_a_rank(cluster: hvdnb.Cluster) -> None:
    with suppress(hvdnb.ClusterError):
        cluster.run("if hvd.rank(): os.kill(os.getpid(), 9)\nhvd.allreduce(1.0)")


def recoveries(repeats: int) -> list[tuple[str, ...]]:
    rounds = []
    for _ in range(repeats):
        cluster = hvdnb.Cluster(workers=2, gpus="none")
        try:
            start = seconds(cluster.start)
            cluster.run(STATE)
            rescue, recovery = seconds(partial(kill_a_rank, cluster)), seconds(cluster.recover)
            assert cluster.run("int(model.optimizer.iterations), len(x)") == [(2, 12_207)] * 2
        finally:
            cluster.stop()
        rounds.append((start, rescue, recovery, recovery - start))
    names = "a start", "from the death to its error", "a recovery", "a recovery, beyond a start"
    rows = zip(names, zip(*rounds, strict=True), strict=True)
    return [("seconds", "median", "most")] + [
        (name, f"{median(values):.1f}", f"{max(values):.1f}") for name, values in rows
    ]


def readiness(repeats: int) -> list[tuple[str, ...]]:
    table: list[tuple[str, ...]] = [("ms", "with rescue", "without", "ratio")]
    with (
        hvdnb.Cluster(workers=2, gpus="none") as ready,
        hvdnb.Cluster(workers=2, gpus="none", env={"HVDNB_RESCUE_LIMIT": "0"}) as plain,
    ):
        times: dict[hvdnb.Cluster, list[float]]
        for cluster in ready, plain:
            cluster.run(STATE + SMALL_MODEL)
        for name, source in CELLS.items():
            times = {ready: [], plain: []}
            for number in range(repeats + 1):
                for cluster in (ready, plain) if number % 2 else (plain, ready):
                    times[cluster].append(1000 * seconds(partial(cluster.run, source)))
            ours, theirs = times[ready][1:], times[plain][1:]  # The first fit is traced.
            table.append(
                (name, f"{median(ours):.0f}", f"{median(theirs):.0f}", ratio(ours, theirs))
            )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    for measure in recoveries, readiness:
        print(format_table(measure(repeats)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
