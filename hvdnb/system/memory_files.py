"""Memory that another process of the same user, on the same host, can open through /proc."""

import ctypes
import os
from typing import BinaryIO, NamedTuple, Self

_CLOSE_AT_EXEC = 1


class MemoryFile(NamedTuple):
    """The address of a file in memory. It has no name, and goes with its last descriptor."""

    process: int
    descriptor: int
    # It follows the data. On another host or in a container, the two numbers mean something else.
    token: str

    @classmethod
    def create(cls, size: int) -> Self:
        """The caller closes `descriptor`. Raises OSError where the system has no such files."""
        # Unlike /dev/shm, this has no limit of its own. Some builds of Python lack the call.
        descriptor = ctypes.CDLL(None).memfd_create(b"hvdnb", _CLOSE_AT_EXEC)
        token = os.urandom(16).hex()
        os.pwrite(descriptor, token.encode(), size)
        return cls(os.getpid(), descriptor, token)

    def open(self) -> BinaryIO:
        """For reading. Raises OSError if this process cannot reach it."""
        path = f"/proc/{self.process}/fd/{self.descriptor}"
        size = os.path.getsize(path) - len(self.token)
        if size < 0 or not os.path.isfile(path):  # Opening a pipe would wait.
            raise FileNotFoundError(path)
        file = open(path, "rb")  # noqa: SIM115
        if os.pread(file.fileno(), len(self.token), size) != self.token.encode():
            file.close()
            raise FileNotFoundError(path)
        return file
