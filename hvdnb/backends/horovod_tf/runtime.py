"""The only place that really initialises and shuts down Horovod.

Horovod is up only during a job. While it is up its thread spins on a core, and shutting it down
is also the one way to free ranks from collectives. A cycle takes milliseconds, and variables and
traced functions survive it.
"""

import atexit
import ctypes
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from horovod.tensorflow import mpi_ops

Ranks = tuple[int, ...]
_IDLE_MILLISECONDS = 50
# Larger tensors are reduced alone, instead of being copied into a buffer and out again.
# Over a network a message costs more, so the copy pays for longer.
_FUSION_BYTES_ON_ONE_HOST, _FUSION_BYTES_ACROSS_HOSTS = 512 * 1024, 4 * 1024**2


class Runtime:
    def __init__(self, comm: Any, tunes_cycle: bool) -> None:
        self._comm = comm
        self._tunes_cycle = tunes_cycle
        self._init, self._shutdown = mpi_ops.init, mpi_ops.shutdown
        self._library = mpi_ops._basics.MPI_LIB_CTYPES
        # Horovod forgets its process sets at shutdown and numbers them in the order given. Sets
        # are only ever appended here, so a number in a traced function keeps its meaning.
        self._process_sets: list[Ranks] = [tuple(range(comm.size))]
        self._threads: set[str] = set()
        self._up = False
        self.built_by_hvdnb = hasattr(self._library, "horovod_hvdnb_record")
        if self.built_by_hvdnb:
            for counter in ("entered", "left", "waited", "communicated", "record"):
                getattr(self._library, f"horovod_hvdnb_{counter}").restype = ctypes.c_longlong

    def start(self) -> None:
        if self._up:
            return
        if self.built_by_hvdnb:
            # Ranks outside a process set have to keep cycling for those inside it.
            sleeps = self._tunes_cycle and len(self._process_sets) == 1
            self._library.horovod_hvdnb_sleep(_IDLE_MILLISECONDS if sleeps else 0)
        before = set(os.listdir("/proc/self/task"))
        self._init(self._comm, [mpi_ops.ProcessSet(ranks) for ranks in self._process_sets[1:]])
        atexit.unregister(self._shutdown)  # Each init registers it once more.
        self._threads = set(os.listdir("/proc/self/task")) - before
        self._up = True

    def stop(self) -> None:
        self._shutdown()
        self._up = False

    def add_process_sets(self, sets: Iterable[Ranks]) -> None:
        self.stop()
        self._process_sets += [r for r in dict.fromkeys(sets) if r not in self._process_sets]
        self.start()

    def process_set_id(self, ranks: Ranks) -> int | None:
        return self._process_sets.index(ranks) if ranks in self._process_sets else None

    def queue_counts(self) -> tuple[int, int]:
        """How many tensors have entered and left the queues. Another's build doesn't count."""
        if not self.built_by_hvdnb:
            return 0, 0
        left = self._library.horovod_hvdnb_left()
        return self._library.horovod_hvdnb_entered(), left

    def waited_seconds(self) -> float:
        """For how long, in all, some tensor has waited for the other ranks."""
        return self._library.horovod_hvdnb_waited() / 1e9 if self.built_by_hvdnb else 0.0

    def communicated_seconds(self) -> float:
        return self._library.horovod_hvdnb_communicated() / 1e9 if self.built_by_hvdnb else 0.0

    def record_spans(self, buffer: Any) -> int:
        """Fills an array with rows of activity, start and end. Returns the last one's count."""
        if not self.built_by_hvdnb:
            return 0
        address, room = (None, 0) if buffer is None else (buffer.ctypes.data, len(buffer))
        return self._library.horovod_hvdnb_record(ctypes.c_void_p(address), ctypes.c_longlong(room))

    def cpu_seconds(self) -> float:
        """The CPU time of Horovod's own threads."""
        total = 0.0
        for thread in self._threads:
            with suppress(OSError):
                total += time.clock_gettime((~int(thread) << 3) | 6)  # Linux's per-thread clock
        return total


def tune_fusion(
    runtime: Runtime, on_gpu: bool, spans_hosts: bool, cycle_time_is_ours: bool
) -> list[str]:
    """Settles the fusion threshold before the first init. Returns notes for the user."""
    if runtime.built_by_hvdnb:
        if not on_gpu:
            size = _FUSION_BYTES_ACROSS_HOSTS if spans_hosts else _FUSION_BYTES_ON_ONE_HOST
            os.environ.setdefault("HOROVOD_FUSION_THRESHOLD", str(size))
        return []
    if not {"HOROVOD_CYCLE_TIME", "HOROVOD_FUSION_THRESHOLD"} <= set(os.environ):
        return []
    # Unrepaired, Horovod crashes at its second init if both settings are fixed.
    del os.environ["HOROVOD_CYCLE_TIME"]
    return [
        f"{'The tuned cycle time' if cycle_time_is_ours else 'HOROVOD_CYCLE_TIME'} is not used: "
        "together with a fusion threshold it crashes this Horovod. "
        "`hvdnb setup --force` builds one that takes both."
    ]
