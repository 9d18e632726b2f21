"""Holds a job's input, and spreads it from rank 0 to all ranks, with one copy on each host.

The ranks of a host map that copy privately: a page is copied for a rank when it writes to it.
"""

import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hvdnb import serialization
from hvdnb.config.values import format_size, name_ranks
from hvdnb.errors import UsageError
from hvdnb.system.memory_files import MemoryFile

_MPI_PIECE = 1024**3  # MPI counts in 32 bits.
# Each mapping holds a file descriptor for as long as one of its arrays lives.
_SMALLEST_SHARED = 4 * 1024**2


def _map_privately(address: MemoryFile, size: int) -> mmap.mmap | None:
    with suppress(OSError), address.open() as file:
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
    return None


class Inbox:
    """Room for parts of these sizes. With `is_for_host`, other ranks may come to share it."""

    def __init__(self, sizes: Sequence[int] = (), is_for_host: bool = False) -> None:
        self._sizes = sizes
        self.address: MemoryFile | None = None
        total = _total(sizes)
        if is_for_host and total >= _SMALLEST_SHARED:
            with suppress(OSError):
                self.data = self._make_shared(total)
        if self.address is None:
            self.data = np.empty(total, np.uint8)

    def _make_shared(self, total: int) -> np.ndarray:
        address = MemoryFile.create(total)
        weakref.finalize(self, os.close, address.descriptor)
        data = np.frombuffer(mmap.mmap(address.descriptor, total), np.uint8)
        self.address = address
        return data

    def parts(self) -> list[memoryview]:
        """This rank's own, whatever it does to them."""
        own: Any = self.data
        if self.address:
            own = _map_privately(self.address, len(self.data)) or self.data.copy()
        return serialization.split(memoryview(own), self._sizes)


def make_room(sizes: Sequence[int], rank: int) -> Inbox:
    """For an upload from the notebook."""
    serialization.check_memory(_total(sizes), "The workers")
    try:
        return Inbox(sizes, is_for_host=rank == 0)
    except MemoryError:
        raise _refusal(sizes, [rank]) from None


def spread(
    uploaded: Inbox, sizes: Sequence[int], comm: Any, is_first_on_host: bool
) -> list[memoryview]:
    """Gives every rank the parts that rank 0 has in `uploaded`, or refuses on all ranks."""
    total = _total(sizes)
    inbox = uploaded if comm.rank == 0 else None
    shared = parts = None
    if is_first_on_host and inbox is None:
        inbox = _room_if_possible(sizes, is_for_host=True)
    if total >= _SMALLEST_SHARED:
        addresses = filter(None, comm.allgather(inbox and inbox.address))
        mappings = () if is_first_on_host else (_map_privately(a, total) for a in addresses)
        shared = next(filter(None, mappings), None)
    if not (is_first_on_host or shared):
        inbox = _room_if_possible(sizes, is_for_host=False)
    _agree(comm, sizes, has_room=bool(inbox or shared))
    group = comm.Split(color=int(shared is None)) if total >= _SMALLEST_SHARED else comm
    if inbox:
        for start in range(0, total, _MPI_PIECE):
            group.Bcast(inbox.data[start : start + _MPI_PIECE])
        with suppress(MemoryError):
            parts = inbox.parts()
    elif shared:
        parts = serialization.split(memoryview(shared), sizes)
    if group is not comm:
        group.Free()
    _agree(comm, sizes, has_room=parts is not None)  # Also waits until a shared copy is filled.
    return parts or []


def _total(sizes: Sequence[int]) -> int:
    return sum(map(serialization.padded, sizes))


def _room_if_possible(sizes: Sequence[int], is_for_host: bool) -> Inbox | None:
    with suppress(MemoryError, UsageError):
        if _total(sizes) >= _SMALLEST_SHARED:
            serialization.check_memory(_total(sizes), "A worker")
        return Inbox(sizes, is_for_host)
    return None


def _agree(comm: Any, sizes: Sequence[int], has_room: bool) -> None:
    if lacking := [rank for rank, has in enumerate(comm.allgather(has_room)) if not has]:
        raise _refusal(sizes, lacking)


def _refusal(sizes: Sequence[int], ranks: list[int]) -> UsageError:
    return UsageError(
        f"There is no memory for {format_size(_total(sizes))} on {name_ranks(ranks)}, so nothing "
        "was changed. Delete variables there, scatter the data, or read it from a file."
    )
