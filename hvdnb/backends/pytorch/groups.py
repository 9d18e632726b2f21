"""The worker's process groups, and what `init_process_group` and its kin do on a worker."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from hvdnb.backends.pytorch.activity import TorchActivity
from hvdnb.backends.pytorch.channel import Channel
from hvdnb.backends.pytorch.messages import Mailbox
from hvdnb.backends.pytorch.nccl import Nccl
from hvdnb.backends.pytorch.process_group import NAME, Group
from hvdnb.errors import UsageError
from hvdnb.internals.torch import TORCH
from hvdnb.worker.backend import Ranks
from hvdnb.worker.supervisor import Supervisor


class Groups:
    """One channel for each set of ranks. They last as long as the worker."""

    def __init__(self, world: Any, activity: TorchActivity, nccl: Nccl | None) -> None:
        self._world, self._activity, self.nccl = world.Dup(), activity, nccl
        self._everyone = tuple(range(world.size))
        # Alike on all ranks. None where this one is no member.
        self._mailboxes: dict[Ranks, Mailbox | None] = {}
        self.add([self._everyone])

    @property
    def mailboxes(self) -> list[Mailbox]:
        return [box for box in self._mailboxes.values() if box]

    def add(self, sets: Iterable[Ranks]) -> None:
        """On all ranks."""
        for ranks in [each for each in dict.fromkeys(sets) if each not in self._mailboxes]:
            self._mailboxes[ranks] = None
            if self._world.rank in ranks:
                members = self._world.group.Incl(ranks)
                comm = self._world.Create_group(members)
                self._mailboxes[ranks] = Mailbox(Channel(comm, ranks, self._activity))

    def install(self, supervisor: Supervisor) -> None:
        """Makes the default group, and has all later ones made alike."""
        make = TORCH.original(c10d, "_new_process_group_helper")
        init = TORCH.original(c10d, "init_process_group")

        def make_ours(
            size: int, rank: int, members: list[int], _: Any, *more: Any, **options: Any
        ) -> Any:
            ranks = tuple(members) or self._everyone
            if ranks not in self._mailboxes:
                supervisor.add_process_sets([ranks], [])
            options |= {"device_id": None, "backend_options": None}
            return make(size, rank, members, dist.Backend(NAME), *more, **options)

        def init_process_group(*args: Any, **kwargs: Any) -> None:
            """The default group is ready in every cell, so this only checks its arguments."""
            self._check_place(inspect.signature(init).bind(*args, **kwargs).arguments)

        def destroy_process_group(group: Any = None) -> None:
            """Does nothing, so that models can go on with their group in the next cell."""

        def monitored_barrier(group: Any = None, *_: Any, **__: Any) -> None:
            """A plain barrier, since hvdnb names the ranks that do not come."""
            dist.barrier(group)

        dist.Backend.register_backend(NAME, self._create, True, ["cpu", "cuda"])
        TORCH.patch(c10d, "_new_process_group_helper", make_ours)
        init(NAME, store=dist.HashStore(), rank=self._world.rank, world_size=self._world.size)
        for module in dist, c10d:
            for function in init_process_group, destroy_process_group, monitored_barrier:
                TORCH.patch(module, function.__name__, function)

    def _create(self, options: Any, _: Any) -> Group:
        mailbox = self._mailboxes[tuple(options.global_ranks_in_group) or self._everyone]
        assert mailbox
        return Group(mailbox.channel, mailbox, self.nccl)

    def _check_place(self, arguments: dict[str, Any]) -> None:
        for name, own in ("world_size", self._world.size), ("rank", self._world.rank):
            if (asked := arguments.get(name, -1)) not in (-1, own):
                raise UsageError(
                    f"init_process_group was given {name}={asked!r}, but here that is {own}. "
                    "Use rank=hvd.rank() and world_size=hvd.size(), or leave both out."
                )
