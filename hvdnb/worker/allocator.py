"""Keeps glibc from handing each step's tensors back to the system, and faulting them in again."""

import ctypes
import os
import threading
import time
from collections.abc import Callable

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_MIB = 1024**2
_IDLE_SECONDS = 30
_libc = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    tunables = os.environ.get("GLIBC_TUNABLES", "").replace("glibc.malloc.hugetlb", "")
    is_users_own = "malloc" in tunables or any(name.startswith("MALLOC_") for name in os.environ)
    if hasattr(_libc, "malloc_trim") and not is_users_own:
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)  # The most that it takes.
        _libc.mallopt(_M_TRIM_THRESHOLD, 1024 * _MIB)
        _libc.mallopt(_M_TOP_PAD, 64 * _MIB)  # Else a thread's empty heaps are unmapped.


def release() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def release_when_idle(idle_seconds: Callable[[], float]) -> None:
    """Not at once, since the next cell would have to fault it all in again."""

    def watch() -> None:
        while True:
            time.sleep(_IDLE_SECONDS)
            if _IDLE_SECONDS <= idle_seconds() < 3 * _IDLE_SECONDS:
                release()

    threading.Thread(target=watch, name="hvdnb-allocator", daemon=True).start()
