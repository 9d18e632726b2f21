"""What a user's `hvd.init`, `hvd.shutdown` and process-set calls do in a long-lived worker."""

import sys
from collections.abc import Iterable
from typing import Any

from mpi4py import MPI

from hvdnb.backends.horovod_core.runtime import Runtime
from hvdnb.errors import SetupError, UsageError
from hvdnb.internals.horovod import HOROVOD
from hvdnb.worker.backend import Ranks
from hvdnb.worker.context import worker

_CONSTANTS = ("local_rank", "local_size", "cross_rank", "cross_size")


def replace_in_horovod(mpi_ops: Any, function: str, replacement: Any) -> None:
    """Horovod's modules import each other's functions by name, so each holds its own reference."""
    original = HOROVOD.original(mpi_ops, function)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "horovod" and vars(module).get(function) is original:
            HOROVOD.patch(module, function, replacement)


def _constant(value: Any) -> Any:
    return lambda: value


class Lifecycle:
    """Its public methods take the place of Horovod's functions of those names."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def _world(self) -> Ranks:
        return self._runtime.everyone

    def install(self) -> None:
        """Call while Horovod is up."""
        mpi_ops = self._runtime.mpi_ops
        # These also have to answer between cells, and in a `finally` after a release.
        for name in (*_CONSTANTS, "is_initialized"):
            replace_in_horovod(mpi_ops, name, _constant(HOROVOD.original(mpi_ops, name)()))
        place = HOROVOD.original(mpi_ops, "rank")(), HOROVOD.original(mpi_ops, "size")()
        if place != (worker().rank, worker().size):
            raise SetupError(
                f"Rank {worker().rank} of {worker().size} is Horovod's rank {place[0]} of "
                f"{place[1]}. Horovod and the launcher must use the same MPI; run "
                "`hvdnb setup --force`."
            )
        replace_in_horovod(mpi_ops, "rank", lambda: worker().rank)
        replace_in_horovod(mpi_ops, "size", lambda: worker().size)
        for name in ("init", "shutdown", "add_process_set", "remove_process_set"):
            replace_in_horovod(mpi_ops, name, getattr(self, name))
        if not self._runtime.built_by_hvdnb:
            replace_in_horovod(mpi_ops, "join", self._refuse_join)

    def init(self, comm: Any = None, process_sets: Any = None) -> None:
        """Horovod is ready in every cell; this only registers `process_sets`."""
        if comm is not None and self._ranks_of(comm) not in ((), self._world):
            raise UsageError(
                "Horovod spans all workers and cannot be limited with hvd.init(comm). For a part "
                "of them, pass process_set=hvd.add_process_set([...]) to the collectives."
            )
        if process_sets is not None and str(process_sets).lower() != "dynamic":
            self._register(list(process_sets))

    def shutdown(self) -> None:
        """Does nothing: Horovod is shut down at the end of every cell."""

    def add_process_set(self, process_set: Any) -> Any:
        """Registers a ProcessSet or list of ranks. Adding one again gives the same set."""
        if not isinstance(process_set, self._runtime.mpi_ops.ProcessSet):
            process_set = self._runtime.mpi_ops.ProcessSet(process_set)
        self._register([process_set])
        return process_set

    def remove_process_set(self, process_set: Any) -> bool:
        """Makes the object unusable. Its number is never given to other ranks."""
        if not process_set.process_set_id:
            return False
        process_set.process_set_id = None
        return True

    def _register(self, process_sets: list[Any]) -> None:
        listed: list[Ranks] = []
        # A split communicator means another set on each rank, and all of them are wanted.
        from_comms: list[Ranks] = []
        for process_set in process_sets:
            if not isinstance(process_set, self._runtime.mpi_ops.ProcessSet):
                raise UsageError(f"{process_set!r} is no process set. Use hvd.ProcessSet([0, 1]).")
            is_listed = process_set.mpi_comm is None
            ranks = self._ranks_of(process_set.ranks if is_listed else process_set.mpi_comm)
            if not ranks or len(set(ranks).intersection(self._world)) != len(ranks):
                raise UsageError(
                    f"{list(ranks)} is no process set. Name different ranks from 0 to "
                    f"{self._world[-1]}."
                )
            process_set.ranks = list(ranks)
            (listed if is_listed else from_comms).append(ranks)
        if from_comms or None in map(self._runtime.process_set_id, listed):
            worker().supervisor.add_process_sets(listed, from_comms)
        for process_set in process_sets:
            process_set.process_set_id = self._runtime.process_set_id(tuple(process_set.ranks))

    @staticmethod
    def _ranks_of(members: Any) -> Ranks:
        if isinstance(members, Iterable):
            return tuple(sorted(members))
        return tuple(sorted(members.group.Translate_ranks(None, MPI.COMM_WORLD.group)))

    @staticmethod
    def _refuse_join() -> None:
        raise UsageError(
            "With this Horovod hvd.join() works only once, and an error during it crashes. "
            "Run `hvdnb setup --force` for a repaired one, or use hvdnb.fit for uneven data."
        )
