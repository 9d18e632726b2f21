"""Lets a group's ranks begin each collective together, or not at all.

Before a collective, every rank tells the others what it is about to do. If all say the same, all
go through with it. So a transfer never lacks a rank, and never has to be broken off. A rank that
will not come says nothing, by an empty announcement, and that frees the others.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hvdnb.backends.pytorch.activity import TorchActivity
from hvdnb.errors import UsageError
from hvdnb.worker import interrupts
from hvdnb.worker.agreement import Released
from hvdnb.worker.backend import Ranks

ANNOUNCEMENT_BYTES = 96
_NOTHING = bytes(ANNOUNCEMENT_BYTES)


def as_announcement(what: str) -> bytes:
    return what.encode()[:ANNOUNCEMENT_BYTES].ljust(ANNOUNCEMENT_BYTES)


class Channel:
    """Serves all process groups that have these ranks. In a trial, `workers` are other numbers."""

    def __init__(self, comm: Any, ranks: Ranks, workers: Ranks, activity: TorchActivity) -> None:
        self.comm, self.ranks, self.workers, self.activity = comm, ranks, workers, activity
        self.is_aborted = False
        # False while the worker has other peers, as it has in a trial.
        self.is_current = True
        self._turn = threading.Lock()
        # Whether this rank has been part of a round with an empty announcement. That is the last.
        self._is_closed = False
        self._last_round: tuple[Any, bytearray] | None = None

    @contextmanager
    def meeting(self, what: str) -> Iterator[None]:
        """All ranks run the block, or none does. So nothing in it may fail on one rank alone."""
        if not self.is_current:
            raise UsageError(
                "This model or process group was made for other ranks. In a sweep, wrap the model "
                "inside the trial."
            )
        with interrupts.postponed():
            try:
                with self._turn:
                    self._meet(as_announcement(what))
                    with self.activity.transferring(what):
                        yield
            finally:
                self._close_if_aborted()

    def abort(self) -> None:
        """On all ranks. Every meeting that has not begun raises, until `reopen`."""
        self.is_aborted = True
        self._close_if_aborted()

    def reopen(self) -> None:
        """On all ranks, once their job has ended."""
        if self._last_round:
            self._last_round[0].Wait()
        self._last_round, self._is_closed, self.is_aborted = None, False, False

    def _meet(self, own: bytes) -> None:
        if self.is_aborted or self._is_closed:
            raise Released("Another rank has left the cell.")
        request, table = self._announce(own)
        self.activity.wait_until(request.Test)
        if table == own * len(self.ranks):
            return
        said = [table[i : i + len(own)] for i in range(0, len(table), len(own))]
        if _NOTHING in said:
            self._is_closed = True
            raise Released("Another rank has left the cell.")
        rank, other = next(pair for pair in zip(self.ranks, said, strict=True) if pair[1] != own)
        raise UsageError(
            f"The ranks are out of step: this one is at {own.decode().strip()}, and rank {rank} "
            f"at {other.decode().strip()}. Make the same calls on every rank, in the same order, "
            "with tensors of the same size and type."
        )

    def _announce(self, own: bytes) -> tuple[Any, bytearray]:
        table = bytearray(len(own) * len(self.ranks))
        return self.comm.Iallgather(own, table), table

    def _close_if_aborted(self) -> None:
        # Whoever has the turn comes here after giving it up.
        if self.is_aborted and self._turn.acquire(blocking=False):
            if not self._is_closed:
                self._is_closed, self._last_round = True, self._announce(_NOTHING)
            self._turn.release()
