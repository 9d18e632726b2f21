"""Counts and times this rank's collectives, for the stall detector and the timeline."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hvdnb.worker.backend import Activity

_SPIN_SECONDS = 0.02
_WAITING = -1
# The timeline's numbers, by the start of a collective's name. A message counts as a broadcast.
_SPANS = {"all_reduce": 0, "all_gather": 1, "gather": 1, "all_to_all": 5, "barrier": 6}
_SPANS |= {"reduce_scatter": 7, "reduce": 0, "": 2}


class TorchActivity(Activity):
    """A collective first waits for the other ranks, and then transfers."""

    def __init__(self) -> None:
        self._entered = self._left = self._transfers = 0
        self._waited = self._communicated = self._cpu = 0.0
        self._spans: Any = None
        self._recorded = 0

    def wait_until(self, is_over: Callable[[], bool]) -> None:
        began = time.monotonic_ns()
        self._entered += 1
        try:
            self.poll(is_over)
        finally:
            self._left += 1
            self._waited += self._end_span(_WAITING, began)

    def poll(self, is_over: Callable[[], bool]) -> None:
        """Its CPU time does not count as computing."""
        sleeps_from, cpu = time.monotonic() + _SPIN_SECONDS, time.thread_time()
        while not is_over():
            if time.monotonic() < sleeps_from:
                os.sched_yield()
            else:
                time.sleep(0.001)
                before, cpu = cpu, time.thread_time()
                self._cpu += cpu - before

    @contextmanager
    def transferring(self, what: str) -> Iterator[None]:
        began = time.monotonic_ns()
        self._entered += 1
        self._transfers += 1
        try:
            yield
        finally:
            self._transfers -= 1
            self._left += 1
            kind = next(number for name, number in _SPANS.items() if what.startswith(name))
            self._communicated += self._end_span(kind, began)

    def _end_span(self, kind: int, began: int) -> float:
        ended = time.monotonic_ns()
        if self._spans is not None and self._recorded < len(self._spans):
            self._spans[self._recorded] = kind, began, ended
            self._recorded += 1
        return (ended - began) / 1e9

    def queue_counts(self) -> tuple[int, int]:
        left = self._left
        return self._entered, left

    def waited_seconds(self) -> float:
        return self._waited

    def communicated_seconds(self) -> float:
        return self._communicated

    def in_flight(self) -> int:
        return self._transfers

    def cpu_seconds(self) -> float:
        return self._cpu

    def record_spans(self, buffer: Any) -> int:
        count, self._spans, self._recorded = self._recorded, buffer, 0
        return count
