"""A start, a trivial cell and a push, with hvdnb and with ipyparallel by hand, in real kernels."""

import argparse
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

from kernel import open_notebook, ratio

from hvdnb.config.values import format_table
from hvdnb.toolchain import find_mpi
from hvdnb.toolchain.mpi.guard import guard_settings

COLLECTIVE = "import tensorflow as tf\ntotal = hvd.allreduce(tf.ones(1))"
DATA = "import numpy as np; x = np.ones(100_000_000, np.float32)"
CELLS_A_ROUND = 50
START = "start to first collective, s"


class Way(NamedTuple):
    start: str
    magic: str
    first_lines: str
    push: str
    stop: str


def hvdnb_way(workers: int) -> Way:
    start = f"%load_ext hvdnb\n%hvd start -n {workers} --gpus none"
    return Way(start, "%%hvd", "", "%hvd push x", "%hvd stop")


def ipyparallel_way(workers: int) -> Way:
    # The MPI's own settings, and the guard that keeps its port off the network.
    variables = find_mpi().environment | guard_settings()
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    start = (
        f"import os, ipyparallel; os.environ.update({variables!r})\n"
        f"cluster = ipyparallel.Cluster(engines='mpi', n={workers})\n"
        "client = cluster.start_and_connect_sync(); client.activate()"
    )
    first_lines = "import horovod.tensorflow as hvd; hvd.init()\n"
    push = "client[:].push({'x': x}, block=True);"
    return Way(start, "%%px", first_lines, push, "cluster.stop_cluster_sync()")


def one_round(ways: dict[int, Way]) -> Iterator[tuple[str, int, float]]:
    """Triples of a figure's name, its side and its value. Both clusters stay up, and take turns."""
    with ExitStack() as cleanup:
        notebooks = {side: cleanup.enter_context(open_notebook()) for side in ways}
        for side, way in ways.items():
            cleanup.callback(notebooks[side].run, way.stop)
            first_cell = f"{way.magic}\n{way.first_lines}{COLLECTIVE}"
            yield START, side, notebooks[side].seconds(way.start, first_cell)
            # Left up, stock Horovod spins, which would slow what follows.
            notebooks[side].run(f"{way.magic}\nhvd.shutdown()")
        cells: dict[int, list[float]] = {side: [] for side in ways}
        for side in [*ways] * CELLS_A_ROUND:
            cells[side].append(notebooks[side].seconds(f"{ways[side].magic}\npass"))
        for side, notebook in notebooks.items():
            yield "a trivial cell, ms", side, 1000 * median(cells[side])
            notebook.run(DATA)
            yield "pushing 400 MB, s", side, notebook.seconds(ways[side].push)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    ways = [hvdnb_way(options.workers), ipyparallel_way(options.workers)]
    figures: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for number in range(options.repeats):
        order = {side: ways[side] for side in (number % 2, 1 - number % 2)}
        for name, side, value in one_round(order):
            figures[name][side].append(value)
    rows = [
        (name, f"{median(ours):.1f}", f"{median(theirs):.1f}", ratio(ours, theirs))
        for name, (ours, theirs) in figures.items()
    ]
    print(format_table([("", "hvdnb", "ipyparallel", "ratio"), *rows]), end="\n\n")


if __name__ == "__main__":
    main()
