"""Moves a worker between the world of all ranks and the group of a trial."""

import os
from typing import Any, NamedTuple

from hvdnb.worker.backend import Ranks
from hvdnb.worker.context import Worker
from hvdnb.worker.supervisor import Supervisor


class _Group(NamedTuple):
    comm: Any
    supervisor: Supervisor


class Groups:
    """Each has a supervisor of its own, so its jobs begin, fail and end without the other ranks."""

    def __init__(self, worker: Worker, world: Any) -> None:
        self._worker, self._world = worker, world.Dup()
        self.everyone = self._current = tuple(range(world.size))
        self._groups = {self.everyone: _Group(self._world, worker.supervisor)}

    def enter(self, ranks: Ranks) -> None:
        """On all of these ranks, between jobs."""
        if ranks == self._current:
            return
        worker = self._worker
        worker.supervisor.wait_until_idle()
        if ranks not in self._groups:
            comm = self._world.Create_group(self._world.group.Incl(ranks))
            supervisor = Supervisor(comm, worker.backend, worker.publish)
            supervisor.on_failure = worker.supervisor.on_failure
            self._groups[ranks] = _Group(comm, supervisor)
        comm, supervisor = self._groups[ranks]
        worker.backend.regroup(ranks, comm)
        worker.rank, worker.size, worker.supervisor = comm.rank, comm.size, supervisor
        os.environ.update(RANK=str(comm.rank), WORLD_SIZE=str(comm.size))
        self._current = ranks
