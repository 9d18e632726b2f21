"""hvdnb's ways, run on its workers."""

import functools
from contextlib import nullcontext
from typing import Any
from unittest import mock

import architectures
import horovod.keras as hvd
import tensorflow as tf
import timing
from cases import CASES, PREDICTION_LENGTH

import hvdnb


def _tracing(way: str) -> Any:
    """Takes away what has no setting, while the way's step is traced."""
    if way.endswith("no direct calls"):
        return mock.patch("hvdnb.training.step.steps.DirectCalls", lambda function: function)
    if way.endswith("no fused update"):
        return mock.patch("hvdnb.training.gradients.fused_updates.apply", lambda *_: False)
    return nullcontext()


@functools.cache
def turn(way: str, name: str) -> timing.Turn:
    workers, batch_size = hvd.size(), CASES[name].batch_size
    count, optimizer = timing.rows(name, workers), timing.optimizer(name)
    if way.endswith("one group"):
        optimizer = hvd.DistributedOptimizer(optimizer, groups=1)
    elif not way.startswith("hvdnb."):
        optimizer = hvd.DistributedOptimizer(optimizer)
    model = timing.compiled(name, optimizer)
    if way == "hvdnb.predict":
        x = timing.arrays(model, name, workers * PREDICTION_LENGTH)[0]
        return timing.timed_call(lambda: hvdnb.predict(model, x, batch_size), len(x))
    if way.startswith("hvdnb.fit"):
        options = {"verbose": int("no widget" not in way)}
        if "sharded" in way:  # Each such fit traces its step anew, in the epoch that is not timed.
            options |= {"shard_optimizer": True, "epochs": 2}
        data = timing.arrays(model, name, workers)
        fit = functools.partial(hvdnb.fit, model, *data, batch_size, **options)
        with _tracing(way):
            return timing.timed_epoch(fit, count)
    if way == "model.fit":
        data = timing.batches(model, name, seed=hvd.rank())
        return timing.timed_epoch(functools.partial(model.fit, data, shuffle=False), count)
    # The bare loop has no shuffling, metrics, callbacks or progress.
    step = tf.function(timing.gradient_step(model, model.optimizer))
    x, y = timing.arrays(model, name, seed=hvd.rank())
    parts = [slice(start, start + batch_size) for start in range(0, len(x), batch_size)]
    return timing.timed_call(lambda: [step(x[part], y[part]) for part in parts], count)


@functools.lru_cache(maxsize=3)
def at_batch_size(name: str, size: int) -> dict[str, timing.Turn]:
    model = timing.compiled(name, timing.optimizer(name))
    count = size * hvd.size() * max(1, CASES[name].steps // 4)
    x, y = architectures.random_data(model, count, 0)
    return {
        "fit": timing.timed_epoch(functools.partial(hvdnb.fit, model, x, y, size), count),
        "predict": timing.timed_call(lambda: hvdnb.predict(model, x, size), count),
    }
