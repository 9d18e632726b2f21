"""The worker's process groups, and what `init_process_group` and its kin do on a worker."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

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
from hvdnb.worker.context import worker


class _TrialTables(c10d._World):
    """torch's tables of groups, which it otherwise keeps in its module."""

    pg_map = pg_names = pg_group_ranks = pg_backend_config = tags_to_pg = pg_to_tag = None

    def __init__(self) -> None:
        super().__init__()
        for name, value in vars(_TrialTables).items():
            if value is None:
                setattr(self, name, {})


class _World(NamedTuple):
    """All workers, or those of a trial."""

    workers: Ranks
    comm: Any
    tables: Any
    # Alike on all ranks. None where this one is no member.
    mailboxes: dict[Ranks, Mailbox | None]


class Groups:
    """One channel for each set of ranks. They last as long as the worker."""

    def __init__(self, world: Any, activity: TorchActivity, nccl: Nccl | None) -> None:
        self._activity, self.nccl = activity, nccl
        self._init = TORCH.original(c10d, "init_process_group")
        self._current = _World(tuple(range(world.size)), world.Dup(), c10d._world, {})
        self._worlds = {self._current.workers: self._current}

    @property
    def _everyone(self) -> Ranks:
        return tuple(range(self._current.comm.size))

    @property
    def mailboxes(self) -> list[Mailbox]:
        return [box for box in self._current.mailboxes.values() if box]

    def add(self, sets: Iterable[Ranks]) -> None:
        """On all ranks."""
        world = self._current
        for ranks in [each for each in dict.fromkeys(sets) if each not in world.mailboxes]:
            world.mailboxes[ranks] = None
            if world.comm.rank in ranks:
                comm = world.comm.Create_group(world.comm.group.Incl(ranks))
                workers = tuple(world.workers[rank] for rank in ranks)
                world.mailboxes[ranks] = Mailbox(Channel(comm, ranks, workers, self._activity))

    def regroup(self, workers: Ranks, comm: Any) -> None:
        """On these workers. The default group is then theirs."""
        for mailbox in self.mailboxes:
            mailbox.channel.is_current = False
        if is_new := workers not in self._worlds:
            self._worlds[workers] = _World(workers, comm.Dup(), _TrialTables(), {})
        self._current = self._worlds[workers]
        TORCH.patch(c10d, "_world", self._current.tables)
        if is_new:
            self._make_default_group()
        for mailbox in self.mailboxes:
            mailbox.channel.is_current = True

    def install(self) -> None:
        """Makes the default group, and has all later ones made alike."""
        make = TORCH.original(c10d, "_new_process_group_helper")

        def make_ours(
            size: int, rank: int, members: list[int], _: Any, *more: Any, **options: Any
        ) -> Any:
            ranks = tuple(members) or self._everyone
            if ranks not in self._current.mailboxes:
                worker().supervisor.add_process_sets([ranks], [])
            options |= {"device_id": None, "backend_options": None}
            return make(size, rank, members, dist.Backend(NAME), *more, **options)

        def init_process_group(*args: Any, **kwargs: Any) -> None:
            """The default group is ready in every cell, so this only checks its arguments."""
            self._check_place(inspect.signature(self._init).bind(*args, **kwargs).arguments)

        def destroy_process_group(group: Any = None) -> None:
            """Does nothing, so that models can go on with their group in the next cell."""

        def monitored_barrier(group: Any = None, *_: Any, **__: Any) -> None:
            """A plain barrier, since hvdnb names the ranks that do not come."""
            dist.barrier(group)

        dist.Backend.register_backend(NAME, self._create, True, ["cpu", "cuda"])
        TORCH.patch(c10d, "_new_process_group_helper", make_ours)
        self._make_default_group()
        for module in dist, c10d:
            for function in init_process_group, destroy_process_group, monitored_barrier:
                TORCH.patch(module, function.__name__, function)

    def _make_default_group(self) -> None:
        self.add([self._everyone])
        comm = self._current.comm
        self._init(NAME, store=dist.HashStore(), rank=comm.rank, world_size=comm.size)

    def _create(self, options: Any, _: Any) -> Group:
        mailbox = self._current.mailboxes[tuple(options.global_ranks_in_group) or self._everyone]
        assert mailbox
        return Group(mailbox.channel, mailbox, self.nccl)

    def _check_place(self, arguments: dict[str, Any]) -> None:
        for name, own in ("world_size", worker().size), ("rank", worker().rank):
            if (asked := arguments.get(name, -1)) not in (-1, own):
                raise UsageError(
                    f"init_process_group was given {name}={asked!r}, but here that is {own}. "
                    "Use rank=hvd.rank() and world_size=hvd.size(), or leave both out."
                )
