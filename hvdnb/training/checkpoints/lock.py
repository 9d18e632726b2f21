"""One fit at a time holds a folder, by a lock that the system drops when its holder dies."""

import fcntl
import getpass
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from hvdnb.errors import UsageError
from hvdnb.worker.context import note

_NAME = ".checkpoint-lock"
_descriptors: set[int] = set()


def _close_in_child() -> None:
    """A forked data loader would share the lock, and may outlive the fit."""
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_close_in_child)


class FolderLock:
    """A locked file in the folder, which names its holder and goes when it is released."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _NAME
        self._descriptor: int | None = None

    def hold(self) -> None:
        """Makes the folder and takes the lock, also anew if they have been deleted."""
        # The last holder may delete the file between its opening and its locking.
        while not self._is_held():
            self.release()
            self._path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = self._open()
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                holder = os.read(descriptor, 200).decode(errors="replace")
                os.close(descriptor)
                raise UsageError(
                    f"{self._path.parent} is in use by another fit ({holder or 'just begun'}). "
                    "Wait for it to end or stop it, or choose another checkpoint folder."
                ) from None
            except OSError:
                note(f"{self._path.parent} cannot be locked, so keep other fits out of it.")
            self._descriptor = descriptor
            _descriptors.add(descriptor)
            with suppress(OSError):  # The lock holds without its label.
                os.ftruncate(descriptor, 0)
                os.write(descriptor, _label().encode())

    def release(self) -> None:
        if self._descriptor is None:
            return
        with suppress(OSError):
            if self._is_held():
                self._path.unlink()
        descriptor, self._descriptor = self._descriptor, None
        _descriptors.discard(descriptor)
        with suppress(OSError):  # A network filesystem reports a failed write here.
            os.close(descriptor)

    def _open(self) -> int:
        try:
            return os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        except PermissionError:
            if not self._path.exists():
                raise
            return os.open(self._path, os.O_RDONLY)  # Another user's fit has made it.

    def _is_held(self) -> bool:
        if self._descriptor is None:
            return False
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        except OSError:
            return False


def _label() -> str:
    user = str(os.getuid())
    with suppress(KeyError, OSError):  # A container's user may have no name.
        user = getpass.getuser()
    since = time.strftime("%Y-%m-%d %H:%M:%S")
    return f"pid {os.getpid()} of {user} on {socket.gethostname()}, since {since}"
