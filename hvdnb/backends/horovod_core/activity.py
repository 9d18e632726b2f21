"""Reads the counters that `horovod_activity.h` compiles into Horovod."""

import ctypes
import time
from contextlib import suppress
from typing import Any

from hvdnb.worker.backend import Activity


class HorovodActivity(Activity):
    """A Horovod that hvdnb has not built has no counters."""

    def __init__(self, mpi_ops: Any) -> None:
        self._library = mpi_ops._basics.MPI_LIB_CTYPES
        self.is_complete = hasattr(self._library, "horovod_hvdnb_record")
        self.has_nccl_edits = hasattr(self._library, "horovod_hvdnb_in_flight")
        if self.has_nccl_edits:
            self._library.horovod_hvdnb_in_flight.restype = ctypes.c_longlong
        # The ids of the threads that Horovod's last init has started.
        self.threads: set[str] = set()
        if self.is_complete:
            for counter in ("entered", "left", "waited", "communicated", "record"):
                getattr(self._library, f"horovod_hvdnb_{counter}").restype = ctypes.c_longlong

    def sleep_when_idle(self, milliseconds: int) -> None:
        if self.is_complete:
            self._library.horovod_hvdnb_sleep(milliseconds)

    def queue_counts(self) -> tuple[int, int]:
        if not self.is_complete:
            return 0, 0
        left = self._library.horovod_hvdnb_left()
        return self._library.horovod_hvdnb_entered(), left

    def waited_seconds(self) -> float:
        return self._library.horovod_hvdnb_waited() / 1e9 if self.is_complete else 0.0

    def communicated_seconds(self) -> float:
        return self._library.horovod_hvdnb_communicated() / 1e9 if self.is_complete else 0.0

    def in_flight(self) -> int:
        return self._library.horovod_hvdnb_in_flight() if self.has_nccl_edits else 0

    def record_spans(self, buffer: Any) -> int:
        if not self.is_complete:
            return 0
        address, room = (None, 0) if buffer is None else (buffer.ctypes.data, len(buffer))
        return self._library.horovod_hvdnb_record(ctypes.c_void_p(address), ctypes.c_longlong(room))

    def cpu_seconds(self) -> float:
        total = 0.0
        for thread in self.threads:
            with suppress(OSError):
                total += time.clock_gettime((~int(thread) << 3) | 6)  # Linux's per-thread clock
        return total
