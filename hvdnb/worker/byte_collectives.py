"""Bytes between ranks, by non-blocking MPI, so that a failure elsewhere frees the wait."""

import os
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from hvdnb.errors import UsageError
from hvdnb.worker.agreement import Agreement, uninterruptibly

_LARGEST = 2**31 - 1  # MPI counts in 32 bits.


class _Kind(IntEnum):
    GATHER = 1
    SWAP = 2


class ByteCollectives:
    """Each begins with an `agreement`, at which ranks may wait. Only then does the data move."""

    def __init__(self, world: Any, is_released: Callable[[], bool]) -> None:
        self.agreement = Agreement(world.Dup(), is_released)
        # How many transfers this rank has begun.
        self.transfers = 0
        self._world, self._comm = world.Dup(), world.Dup()
        self._unfinished: list[tuple[Any, ...]] = []
        # MPI may still use the buffers of these.
        self._abandoned: list[Any] = []

    @property
    def is_transferring(self) -> bool:
        return bool(self._unfinished)

    def gather(self, data: bytes) -> list[np.ndarray]:
        """Every rank's bytes."""
        sizes = self._agree(_Kind.GATHER, len(data))
        received = np.empty(sum(sizes), np.uint8)
        self._transfer(self._comm.Iallgatherv, np.frombuffer(data, np.uint8), [received, sizes])
        return np.split(received, np.cumsum(sizes)[:-1])

    def swap(self, parts: Sequence[bytes]) -> list[np.ndarray]:
        """Sends `parts[r]` to rank r, and returns what each rank sent to this one."""
        own_sizes, sizes = np.array([len(part) for part in parts]), np.empty(len(parts), np.int64)
        self._agree(_Kind.SWAP, int(own_sizes.sum()))
        self._transfer(self._comm.Ialltoall, own_sizes, sizes)
        sent, received = np.frombuffer(b"".join(parts), np.uint8), np.empty(sizes.sum(), np.uint8)
        self._transfer(
            self._comm.Ialltoallv, [sent, own_sizes.tolist()], [received, sizes.tolist()]
        )
        return np.split(received, np.cumsum(sizes)[:-1])

    def settle(self, agreements: int, transfers: Sequence[int]) -> None:
        """After a job, on all ranks, given the most agreements and each rank's transfers."""
        self.agreement.settle(agreements)
        if len(set(transfers)) > 1:
            # MPI cannot cancel a transfer that some ranks never began, so it is left behind.
            self._abandoned.append((self._comm, self._unfinished))
            self._comm, self._unfinished, self.transfers = self._world.Dup(), [], 0
        while self._unfinished:
            self._unfinished[-1][0].Wait()
            self._unfinished.pop()

    def _agree(self, kind: _Kind, size: int) -> list[int]:
        kinds, sizes = zip(*self.agreement.exchange([kind, size]), strict=True)
        if len(set(kinds)) > 1:
            raise UsageError(
                "The ranks are out of step. Make the same calls to hvdnb on every rank, in the "
                "same order."
            )
        if sum(sizes) > _LARGEST:
            raise UsageError(
                "More than 2 GiB cannot be collected on every rank. Write it to files instead, "
                "as hvdnb.predict does with output=DIR."
            )
        return [int(size) for size in sizes]

    def _transfer(self, start: Callable[[Any, Any], Any], sent: Any, received: Any) -> None:
        def post() -> None:
            self._unfinished.append((start(sent, received), sent, received))
            self.transfers += 1

        uninterruptibly(post)
        # All ranks have come this far, so this is work and not waiting.
        while not self._unfinished[-1][0].Test():
            self.agreement.check_release()
            os.sched_yield()
        self._unfinished.pop()
