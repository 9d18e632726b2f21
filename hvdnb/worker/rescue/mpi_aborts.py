"""Holds back Open MPI's abort, which would end this rank as soon as a peer on another host dies."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

import psutil

from hvdnb.system.files import read_end

# The agent ends the rank long before, once its variables are saved.
_DELAY_SECONDS = 3600
# Open MPI shows a held abort in no other way than by this line.
_ANNOUNCEMENT = f"Delaying for {_DELAY_SECONDS} seconds before aborting"


def delay() -> None:
    """In the worker, once MPI has started. Other MPIs are left alone."""
    for mapped in psutil.Process().memory_maps():
        if os.path.basename(mapped.path).startswith("libopen-pal"):
            with suppress(OSError, ValueError):
                library = ctypes.CDLL(mapped.path)
                ctypes.c_int.in_dll(library, "opal_abort_delay").value = _DELAY_SECONDS


def last_words(stderr: Path) -> str | None:
    """From outside the worker, whose abort may hold the GIL. None unless one is being held."""
    with suppress(OSError):
        before, announcement, _ = read_end(stderr, 65536)[0].partition(_ANNOUNCEMENT)
        if announcement:
            return "\n".join(before.splitlines()[-9:-1])
    return None
