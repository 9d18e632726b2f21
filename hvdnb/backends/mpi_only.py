"""`--framework none`: workers that have MPI, and load no framework."""

import random
from typing import Any, NamedTuple

import numpy as np

from hvdnb.errors import UsageError
from hvdnb.worker import exchange
from hvdnb.worker.backend import Backend, Ranks, RankSetup
from hvdnb.worker.context import framework
from hvdnb.worker.supervisor import Supervisor


class RankInfo:
    """The `hvd` of ranks without Horovod: it says where this rank is."""

    def __init__(self, rank: int, size: int, local_rank: int, local_size: int) -> None:
        self.init = lambda: None
        self.place = rank, size
        self.rank, self.size = lambda: self.place[0], lambda: self.place[1]
        self.local_rank, self.local_size = lambda: local_rank, lambda: local_size


class _Hvd(RankInfo):
    def allgather_object(self, obj: Any, session: Any = None, name: str | None = None) -> list[Any]:
        """Every rank's object, on every rank."""
        return _gather(f"allgather_object(name={name!r})", obj)

    def broadcast_object(
        self, obj: Any, root_rank: int = 0, session: Any = None, name: str | None = None
    ) -> Any:
        """The object of `root_rank`, on every rank."""
        if root_rank not in range(self.size()):
            raise UsageError(f"There is no rank {root_rank}. Choose from 0 to {self.size() - 1}.")
        call = f"broadcast_object(root_rank={int(root_rank)}, name={name!r})"
        return _gather(call, obj if self.rank() == root_rank else None)[root_rank]

    def __getattr__(self, name: str) -> Any:
        if framework() == "torch":
            raise AttributeError(
                f"With --framework torch there is no hvd.{name}. Use torch.distributed."
            )
        raise AttributeError(
            f"With --framework none there is no hvd.{name}. Use hvd.allgather_object, "
            "hvd.broadcast_object or mpi4py, or start the workers without that option."
        )


class _Contribution(NamedTuple):
    call: str
    value: Any


def _gather(call: str, value: Any) -> list[Any]:
    """MPI would pair any two calls, and so hand out wrong values."""
    parts = exchange.gather(_Contribution(call, value))
    for rank, part in enumerate(parts):
        other = (
            f"hvd.{part.call}" if isinstance(part, _Contribution) else "one of hvdnb's functions"
        )
        if other != f"hvd.{call}":
            raise UsageError(
                f"The ranks are out of step: this one called hvd.{call}, and rank {rank} {other}. "
                "Make the same calls on every rank, in the same order."
            )
    return [part.value for part in parts]


class MpiOnly(Backend):
    """Has no collectives of its own, so there is nothing to begin, end or abort."""

    def __init__(self, setup: RankSetup) -> None:
        super().__init__(setup)
        world, placement = setup.world, setup.placement
        local_size = world.allgather(placement.host).count(placement.host)
        self._hvd = _Hvd(world.rank, world.size, placement.local_rank, local_size)
        self._seed = setup.spec.seed

    def install(self, supervisor: Supervisor) -> dict[str, Any]:
        if self._seed is not None:
            random.seed(self._seed)
            np.random.seed(self._seed)
        return {"hvd": self._hvd}

    def regroup(self, ranks: Ranks, comm: Any) -> None:
        self._hvd.place = comm.rank, comm.size


def load(setup: RankSetup) -> Backend:
    return MpiOnly(setup)
