"""A few pieces' worth of shared memory, through which an upload reaches a rank on the same host.

That spares it the controller, and being encrypted and decrypted twice.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from hvdnb.serialization import CHUNK
from hvdnb.system.memory_files import MemoryFile

SLOTS = 4


@contextmanager
def opened() -> Iterator[MemoryFile | None]:
    """None if the system has none."""
    try:
        memory = MemoryFile.create(SLOTS * CHUNK)
    except OSError:
        yield None
        return
    try:
        yield memory
    finally:
        os.close(memory.descriptor)


def put(memory: MemoryFile, slot: int, piece: memoryview) -> None:
    os.pwrite(memory.descriptor, piece, slot * CHUNK)


def take(memory: MemoryFile, slot: int, destination: memoryview) -> bool:
    """Whether this process can reach it, and has filled `destination`."""
    try:
        with memory.open() as file:
            file.seek(slot * CHUNK)
            return file.readinto(destination) == len(destination)  # type: ignore[attr-defined]
    except OSError:
        return False
