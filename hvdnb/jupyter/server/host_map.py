"""Joins a cluster's placement, its hosts' topology and its ranks' use into a map."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from hvdnb.agent.usage import Usage
from hvdnb.config.values import format_indices
from hvdnb.coordinator.state import State
from hvdnb.jupyter.server.model import GpuView, HostView, RankView, SocketView
from hvdnb.placement.layout import Placement
from hvdnb.placement.topology import Core, Topology


def map_hosts(state: State, usage: Mapping[int, Usage]) -> list[HostView]:
    by_host = defaultdict(list)
    for placement in state.placements:
        by_host[placement.host].append(placement)
    hosts = []
    for name, placements in by_host.items():
        topology = state.topologies.get(name, Topology(()))
        sockets = _sockets(topology.cores, placements, usage)
        hosts.append(HostView(name, sockets, _gpus(topology, placements, usage)))
    return hosts


def _sockets(
    cores: Sequence[Core], placements: Sequence[Placement], usage: Mapping[int, Usage]
) -> list[SocketView]:
    core_of = {cpu: core for core in cores for cpu in core.cpus}
    loads: dict[Core, float] = {}
    ranks = defaultdict(list)
    for placement in placements:
        own = {core_of[cpu] for cpu in placement.cpus if cpu in core_of}
        used = usage.get(placement.rank)
        # Use is measured by rank, so it is spread evenly over the rank's cores.
        load = None if not used or used.cpu is None else used.cpu / max(1, len(own))
        for core in own:
            loads[core] = loads.get(core, 0) + (load or 0)
        view = RankView(
            placement.rank,
            format_indices(placement.cpus),
            _fraction(load),
            used.memory if used else None,
        )
        ranks[min(own).socket if own else 0].append(view)
    return [
        SocketView(
            socket, [_fraction(loads.get(c)) for c in cores if c.socket == socket], ranks[socket]
        )
        for socket in sorted({core.socket for core in cores} | ranks.keys())
    ]


def _gpus(
    topology: Topology, placements: Sequence[Placement], usage: Mapping[int, Usage]
) -> list[GpuView]:
    users: dict[str, list[Placement]] = {gpu.entry: [] for gpu in topology.gpus}
    for placement in placements:
        for entry in placement.gpu.split(",") if placement.gpu else ():
            users.setdefault(entry, []).append(placement)
    gpus = []
    for entry, sharers in users.items():
        # A rank's figures are those of its first device.
        measured = (usage.get(p.rank) for p in sharers if str(p.gpu).split(",")[0] == entry)
        used = next(filter(None, measured), None)
        load, memory = (used.gpu, used.gpu_memory) if used else (None, None)
        gpus.append(GpuView(entry, [p.rank for p in sharers], _fraction(load), memory))
    return gpus


def _fraction(load: float | None) -> float | None:
    return None if load is None else round(min(1.0, max(0.0, load)), 2)
