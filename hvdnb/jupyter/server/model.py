"""What the sidebar is told. extension/src/model.ts mirrors these classes field by field."""

from dataclasses import dataclass
from typing import Literal

FORMAT = 1

Phase = Literal[
    "queued", "starting", "idle", "busy", "silent", "stopping", "restarting", "ended", "elsewhere"
]
Action = Literal["interrupt", "restart", "stop"]


@dataclass(frozen=True)
class RankView:
    """A rank on the map of its host."""

    rank: int
    cpus: str
    # Its use of its cores, from 0 to 1. This and `memory` are None until measured.
    load: float | None
    memory: int | None


@dataclass(frozen=True)
class SocketView:
    """A CPU socket, with its cores and ranks."""

    socket: int
    # Each core's load from 0 to 1, or None if no rank has the core.
    cores: list[float | None]
    ranks: list[RankView]


@dataclass(frozen=True)
class GpuView:
    """A GPU, and the ranks that use it."""

    name: str
    ranks: list[int]
    load: float | None
    memory: int | None


@dataclass(frozen=True)
class HostView:
    """A host's sockets and GPUs."""

    name: str
    sockets: list[SocketView]
    gpus: list[GpuView]


@dataclass(frozen=True)
class OwnerView:
    """The notebook that drives a cluster."""

    name: str
    # Set if it runs in one of this server's kernels.
    kernel: str | None
    # From the server's root, if the notebook is still there.
    path: str | None


@dataclass(frozen=True)
class Shortcut:
    """A button that runs a line in the cluster's notebook."""

    label: str
    line: str


@dataclass(frozen=True)
class ClusterView:
    """One entry of the sidebar's list."""

    id: str
    name: str
    phase: Phase
    # What a start waits for, or why the cluster ended.
    detail: str
    # Whether it has ended though nobody meant it to, or could not be restarted.
    has_failed: bool
    host: str
    # As Unix time.
    started: float
    workers: int
    keep: bool
    # Whether it is kept, and no kernel drives it.
    is_detached: bool
    # The running cell's progress, or how the last one ended.
    cell: str
    shortcuts: list[Shortcut]
    job: str | None
    seconds_left: float | None
    owner: OwnerView | None
    actions: list[Action]
    hosts: list[HostView]


@dataclass(frozen=True)
class PastCell:
    """One entry of the sidebar's list of runs."""

    id: int
    status: str
    # Its first telling line.
    gist: str
    # Its main metrics, or its number of trials.
    results: str


@dataclass(frozen=True)
class OptionView:
    """One field of the start form."""

    name: str
    flag: str
    # Empty for a switch.
    metavar: str
    help: str
    choices: list[str]
    repeats: bool
    # The launchers that it is for; empty if it is for all.
    launchers: list[str]
    is_common: bool
