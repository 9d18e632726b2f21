"""What part of a fit goes to its checks: whose data it is, equal constants, and verification."""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import hvdnb
from hvdnb.config.values import format_table

EPOCHS = 5
# The model, how its data is passed, and whether its loss is the user's own.
FITS = [
    *((name, "arrays", False) for name in ("dense", "deep-conv", "wide-conv")),
    *(("dense", kind, False) for kind in ("own arrays", "dataset", "own dataset", "PyDataset")),
    *((name, "arrays", True) for name in ("dense", "deep-conv")),
]


@contextmanager
def timed_checks() -> Iterator[list[float]]:
    """Timing them inside the fit resolves a percent, which the difference of two fits does not."""
    from hvdnb.training import fit
    from hvdnb.training.data import ownership
    from hvdnb.training.model_state import replicas
    from hvdnb.training.verification import automatic

    seconds: list[float] = []

    def timed(check: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        result = check(*args, **kwargs)
        seconds.append(time.perf_counter() - began)
        return result

    checks = [
        (ownership, "decide"),
        (fit, "check_no_leak"),
        (replicas, "align_constants"),
        (replicas, "record_fit"),
        (automatic, "verify"),
    ]
    with ExitStack() as stack:
        for module, name in checks:
            stack.enter_context(mock.patch.object(module, name, partial(timed, vars(module)[name])))
        yield seconds


def as_kind(kind: str, x: Any, y: Any, size: int) -> dict[str, Any]:
    import keras
    import tensorflow as tf

    class Batches(keras.utils.PyDataset):
        def __len__(self) -> int:
            return len(x) // size

        def __getitem__(self, index: int) -> Any:
            return x[index * size : (index + 1) * size], y[index * size : (index + 1) * size]

    if kind.startswith("own"):
        x, y = (part.copy() for part in hvdnb.shard(x, y))  # Copies hide where they come from.
    if kind.endswith("arrays"):
        return {"x": x, "y": y, "batch_size": size}
    if kind == "PyDataset":
        return {"x": Batches()}
    return {"x": tf.data.Dataset.from_tensor_slices((x, y)).shuffle(1000).batch(size)}


def one_fit(name: str, kind: str, has_own_loss: bool) -> tuple[float, float]:
    """On the workers. The seconds of the checks, and of a new model's whole fit."""
    import horovod.tensorflow as hvd
    import timing
    from cases import CASES

    model = timing.compiled(name, timing.optimizer(name))
    if has_own_loss:
        loss = model.loss
        model.compile(timing.optimizer(name), lambda y, predicted: loss.call(y, predicted))
    given = as_kind(kind, *timing.arrays(model, name, hvd.size()), CASES[name].batch_size)
    hvd.allgather_object(None)  # Making the data takes each rank another time.
    with timed_checks() as seconds:
        began = time.perf_counter()
        hvdnb.fit(model, **given, epochs=EPOCHS, verbose=0)
        return sum(seconds), time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    rows = [("model", "data", "loss", "checks, ms", "fit, s", "%")]
    with hvdnb.Cluster(workers=2, gpus="none") as cluster:
        for name, kind, has_own_loss in FITS:
            rounds = [cluster.run(one_fit, name, kind, has_own_loss)[0] for _ in range(repeats)]
            checks, whole = map(median, zip(*rounds, strict=True))
            share = median(100 * part / total for part, total in rounds)
            figures = f"{1000 * checks:.0f}", f"{whole:.1f}", f"{share:.1f}"
            rows.append((name, kind, "own" if has_own_loss else "stock", *figures))
    print(format_table(rows), end="\n\n")


if __name__ == "__main__":
    main()
