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
        total = sum(map(serialization.padded, sizes))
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


def spread(
    uploaded: Inbox, sizes: Sequence[int], comm: Any, is_first_on_host: bool
) -> list[memoryview]:
    """Gives every rank the parts that rank 0 has in `uploaded`."""
    inbox = uploaded if comm.rank == 0 else Inbox(sizes, is_first_on_host)
    if len(inbox.data) < _SMALLEST_SHARED:
        comm.Bcast(inbox.data)
        return inbox.parts()
    addresses = filter(None, comm.allgather(inbox.address))
    mappings = () if is_first_on_host else (_map_privately(a, len(inbox.data)) for a in addresses)
    shared = next(filter(None, mappings), None)
    group = comm.Split(color=int(shared is None))
    if shared is None:
        for start in range(0, len(inbox.data), _MPI_PIECE):
            group.Bcast(inbox.data[start : start + _MPI_PIECE])
    group.Free()
    comm.Barrier()
    return serialization.split(memoryview(shared), sizes) if shared else inbox.parts()
