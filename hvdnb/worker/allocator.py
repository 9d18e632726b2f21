"""Hands freed memory back to the system, which glibc does not do from the middle of a heap."""

import ctypes

_libc = ctypes.CDLL(None)


def release() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
