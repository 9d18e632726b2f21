"""NCCL beneath the process groups, for tensors on GPUs.

Ranks reach it only after they have met (`channel.py`). So every operation that it is given is
complete, and its communicators need no abort.
"""

from typing import Any

import torch
import torch.distributed as dist

from hvdnb.backends.pytorch.channel import Channel
from hvdnb.system.ports import port_of, reserve_port
from hvdnb.worker.backend import Ranks, RankSetup


class Nccl:
    """All ranks make it together."""

    device_type = "cuda"

    def __init__(self, setup: RankSetup) -> None:
        self._groups: dict[Ranks, Any] = {}
        self._store = _open_store(setup)

    def takes(self, tensor: Any) -> bool:
        return tensor.device.type == self.device_type and not tensor.is_sparse

    def group_of(self, channel: Channel) -> Any:
        """In a meeting, since connecting waits for all of the channel's ranks."""
        if channel.workers not in self._groups:
            store = dist.PrefixStore(str(channel.workers), self._store)
            place = channel.comm.rank, channel.comm.size
            group, (kind, backend) = dist.ProcessGroup(store, *place), self.connect(store, *place)
            group._set_default_backend(kind)
            group._register_backend(torch.device(self.device_type), kind, backend)
            self._groups[channel.workers] = group
        return self._groups[channel.workers]

    def connect(self, store: Any, rank: int, size: int) -> tuple[Any, Any]:
        return dist.ProcessGroup.BackendType.NCCL, dist.ProcessGroupNCCL(store, rank, size)


def choose_nccl(setup: RankSetup) -> tuple[Nccl | None, list[str]]:
    """On all ranks. Also returns notes for the user."""
    if not all(setup.world.allgather(torch.cuda.is_initialized())):
        return None, []
    if setup.spec.workers_per_gpu > 1:
        return None, ["Workers share GPUs, so their gradients go through the host's memory."]
    if not all(setup.world.allgather(dist.is_nccl_available())):
        return None, ["This torch has no NCCL, so gradients go through the host's memory."]
    return Nccl(setup), ["Gradients go from GPU to GPU, over NCCL."]


def _open_store(setup: RankSetup) -> Any:
    if setup.world.rank > 0:
        return dist.TCPStore(*setup.world.bcast(None))
    # Left to itself, the store would listen on every network.
    listener = reserve_port(setup.address, setup.spec.ports)
    place = setup.address, port_of(listener)
    store = dist.TCPStore(
        *place, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    setup.world.bcast(place)
    return store
