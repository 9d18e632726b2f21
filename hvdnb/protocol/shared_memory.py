"""A few pieces' worth of shared memory, through which an upload reaches a rank on the same host.

That spares it the controller, and being encrypted and decrypted twice. The memory has no name: a
rank opens it through /proc, as only the same user can.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from hvdnb.serialization import CHUNK

SLOTS = 4
_TOKEN_AT = SLOTS * CHUNK


class SharedMemory(NamedTuple):
    """Memory of the notebook's process that a worker on its host can read."""

    process: int
    descriptor: int
    # On another host or in a container, the same numbers mean something else.
    token: str

    def put(self, slot: int, piece: memoryview) -> None:
        with open(self._path, "r+b") as memory:
            memory.seek(slot * CHUNK)
            memory.write(piece)

    def take(self, slot: int, destination: memoryview) -> bool:
        """Whether this process can reach it, and has filled `destination`."""
        try:
            if not os.path.isfile(self._path):
                return False
            with open(self._path, "rb") as memory:
                if os.pread(memory.fileno(), len(self.token), _TOKEN_AT) != self.token.encode():
                    return False
                memory.seek(slot * CHUNK)
                return memory.readinto(destination) == len(destination)
        except OSError:
            return False

    @property
    def _path(self) -> str:
        return f"/proc/{self.process}/fd/{self.descriptor}"


@contextmanager
def opened() -> Iterator[SharedMemory | None]:
    """None if there is no room for one."""
    with ExitStack() as cleanup:
        shared: SharedMemory | None
        try:
            descriptor = cleanup.enter_context(tempfile.TemporaryFile(dir="/dev/shm")).fileno()
            os.posix_fallocate(descriptor, 0, _TOKEN_AT)
            shared = SharedMemory(os.getpid(), descriptor, os.urandom(16).hex())
            os.pwrite(descriptor, shared.token.encode(), _TOKEN_AT)
        except OSError:
            shared = None
        yield shared
