"""Times work on every rank. The ranks agree on how often it runs."""

import math
import time
from collections.abc import Callable
from statistics import median
from typing import Any

from hvdnb.tools.bench.workload import Speed, Transfer, Workload
from hvdnb.worker import exchange
from hvdnb.worker.context import worker

_ALLREDUCE_BYTES = [4, *(1024 * 16**power for power in range(5))]
_SECONDS_PER_SIZE = 0.5


def slowest(seconds: float) -> float:
    return max(exchange.gather(seconds))


def speed(workload: Workload, run: Callable[[int], float]) -> Speed:
    """`run` takes that many steps, and returns their seconds."""
    run(1)  # Tracing.
    steps, seconds = 1, slowest(run(1))
    while seconds < 0.7 * workload.seconds:
        steps = min(30 * steps, math.ceil(steps * workload.seconds / seconds))
        seconds = slowest(run(steps))
    images = steps * workload.batch_size * worker().size
    return Speed(images / seconds, seconds / steps, steps)


def transfers(floats: Callable[[int], Any], allreduce: Callable[[Any], None]) -> list[Transfer]:
    """`floats` makes a tensor of that length."""
    return [_time_allreduce(size, floats(size // 4), allreduce) for size in _ALLREDUCE_BYTES]


def _time_allreduce(size: int, tensor: Any, allreduce: Callable[[Any], None]) -> Transfer:
    def once() -> float:
        began = time.perf_counter()
        allreduce(tensor)
        return time.perf_counter() - began

    once()
    repeats = max(3, min(200, int(_SECONDS_PER_SIZE / slowest(once()))))
    seconds = slowest(median(once() for _ in range(repeats)))
    return Transfer(size, seconds, size / seconds)
