"""`--framework none`: workers that have MPI, and load no framework."""

import random
from typing import Any

import numpy as np

from hvdnb.worker import exchange
from hvdnb.worker.backend import Backend, RankSetup
from hvdnb.worker.supervisor import Supervisor


class RankInfo:
    """The `hvd` of ranks without Horovod: it says where this rank is."""

    def __init__(self, rank: int, size: int, local_rank: int, local_size: int) -> None:
        self.init = lambda: None
        self.rank, self.size = lambda: rank, lambda: size
        self.local_rank, self.local_size = lambda: local_rank, lambda: local_size


class _Hvd(RankInfo):
    def allgather_object(self, obj: Any) -> list[Any]:
        """Every rank's object, on every rank."""
        return exchange.gather(obj)

    def broadcast_object(self, obj: Any, root_rank: int = 0) -> Any:
        """The object of `root_rank`, on every rank."""
        return exchange.broadcast(obj, root_rank)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"With --framework none there is no hvd.{name}. Use hvd.allgather_object, "
            "hvd.broadcast_object or mpi4py, or start the workers without that option."
        )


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


def load(setup: RankSetup) -> Backend:
    return MpiOnly(setup)
