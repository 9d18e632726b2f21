"""The only place that really initialises and shuts down Horovod.

Horovod is up only during a job. While it is up its thread spins on a core, and shutting it down
is also the one way to free ranks from collectives. A cycle takes milliseconds, and variables,
traced functions and NCCL's communicators survive it.
"""

import atexit
import os
from collections.abc import Iterable
from typing import Any

from hvdnb.backends.horovod_core.activity import HorovodActivity
from hvdnb.errors import UsageError
from hvdnb.worker.backend import Ranks

_IDLE_MILLISECONDS = 50
# Larger tensors are reduced alone, instead of being copied into a buffer and out again.
# Over a network a message costs more, so the copy pays for longer.
_FUSION_BYTES_ON_ONE_HOST, _FUSION_BYTES_ACROSS_HOSTS = 512 * 1024, 4 * 1024**2


class Runtime:
    """Horovod's background thread and process sets."""

    def __init__(
        self, mpi_ops: Any, comm: Any, activity: HorovodActivity, tunes_cycle: bool
    ) -> None:
        self.mpi_ops, self._comm = mpi_ops, comm
        self._activity = activity
        self._tunes_cycle = tunes_cycle
        # torch's own `shutdown` would forget the handles that ranks are waiting for.
        self._init, self._shutdown = mpi_ops.init, mpi_ops._basics.shutdown
        # Horovod forgets its process sets at shutdown and numbers them in the order given. Sets
        # are only ever appended here, so a number in a traced function keeps its meaning.
        self._process_sets: list[Ranks] = [tuple(range(comm.size))]
        self._up = False
        # The communicator and process sets of all ranks, and of each group that trials have had.
        self._groups = {self._process_sets[0]: (comm, self._process_sets)}
        self.built_by_hvdnb = activity.is_complete
        if activity.has_nccl_edits:
            mpi_ops._basics.MPI_LIB_CTYPES.horovod_hvdnb_keep_communicators()

    def start(self) -> None:
        if self._up:
            return
        # Ranks outside a process set have to keep cycling for those inside it.
        sleeps = self._tunes_cycle and len(self._process_sets) == 1
        self._activity.sleep_when_idle(_IDLE_MILLISECONDS if sleeps else 0)
        before = set(os.listdir("/proc/self/task"))
        self._init(self._comm, list(map(self.mpi_ops.ProcessSet, self._process_sets[1:])))
        atexit.unregister(self._shutdown)  # Each init registers it once more.
        self._activity.threads = set(os.listdir("/proc/self/task")) - before
        self._up = True

    def stop(self) -> None:
        self._shutdown()
        self._up = False

    @property
    def everyone(self) -> Ranks:
        return self._process_sets[0]

    def regroup(self, ranks: Ranks, comm: Any) -> None:
        """While Horovod is down. It comes up again on these ranks alone."""
        if ranks not in self._groups:
            self._groups[ranks] = comm.Dup(), [tuple(range(comm.size))]
        if self._activity.has_nccl_edits:
            library = self.mpi_ops._basics.MPI_LIB_CTYPES
            if not hasattr(library, "horovod_hvdnb_use_communicators"):
                raise UsageError("This Horovod is too old for sweeps. Run `hvdnb setup --force`.")
            library.horovod_hvdnb_use_communicators(list(self._groups).index(ranks))
        self._comm, self._process_sets = self._groups[ranks]

    def add_process_sets(self, sets: Iterable[Ranks]) -> None:
        self.stop()
        self._process_sets += [r for r in dict.fromkeys(sets) if r not in self._process_sets]
        self.start()

    def process_set_id(self, ranks: Ranks) -> int | None:
        return self._process_sets.index(ranks) if ranks in self._process_sets else None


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
        "together with a fusion threshold it crashes this Horovod. `hvdnb setup --force` builds "
        "one that allows both."
    ]
