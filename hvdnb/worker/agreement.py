"""A few numbers from every rank to every rank, cheap enough for each training step."""

import os
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from hvdnb.errors import HvdnbError

WIDTH = 6
_SPIN_SECONDS = 0.02


class Released(HvdnbError):
    """The rank was freed from a wait because the job failed elsewhere."""


class Agreement:
    """Non-blocking MPI instead of Horovod, whose cycle would cost a tenth of a fast step."""

    def __init__(self, comm: Any, is_released: Callable[[], bool]) -> None:
        self._comm = comm
        self._is_released = is_released
        self._unfinished: list[Any] = []
        self.count = 0
        self.waiting = False
        self.waited_seconds = 0.0
        # Gets each wait's start and end, in nanoseconds.
        self.on_wait: Callable[[int, int], None] | None = None

    def exchange(self, values: Sequence[float]) -> list[list[float]]:
        self.check_release()
        table = self._post(values)
        request, began = self._unfinished[-1], time.monotonic()
        try:
            self.waiting = True
            while not request.Test():
                self.check_release()
                if time.monotonic() < began + _SPIN_SECONDS:
                    os.sched_yield()
                else:
                    time.sleep(0.001)
        finally:
            self.waiting = False
        ended = time.monotonic()
        self.waited_seconds += ended - began
        if self.on_wait:
            self.on_wait(int(began * 1e9), int(ended * 1e9))
        self._unfinished.pop()
        return [table[i : i + len(values)].tolist() for i in range(0, len(table), WIDTH)]

    def settle(self, count: int) -> None:
        """MPI cannot cancel a collective, so ranks that were left behind catch up with blanks."""
        while self.count < count:
            self._post(())
        while self._unfinished:
            self._unfinished.pop().Wait()

    def _post(self, values: Sequence[float]) -> array:
        row = array("d", [*values, *[0.0] * (WIDTH - len(values))])
        table = row * self._comm.size

        def post() -> None:
            self._unfinished.append(self._comm.Iallgather(row, table))
            self.count += 1

        uninterruptibly(post)
        return table

    def check_release(self) -> None:
        if self._is_released():
            raise Released("Another rank has left the cell.")


def uninterruptibly(post: Callable[[], None]) -> None:
    """An interrupt between posting a collective and counting it would put the ranks out of step."""
    post()


# No interrupt is raised while this is on the stack.
UNINTERRUPTIBLE = uninterruptibly.__code__
