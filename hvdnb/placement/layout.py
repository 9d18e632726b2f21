"""Shares hosts out among the workers. Pure: the result depends on the arguments alone."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby

from hvdnb.config.hosts import Host
from hvdnb.config.spec import ClusterSpec
from hvdnb.config.values import format_indices
from hvdnb.errors import UsageError
from hvdnb.placement.gpus import Gpu
from hvdnb.placement.topology import Core, Topology


@dataclass(frozen=True)
class Placement:
    """Where one rank runs."""

    rank: int
    host: str
    local_rank: int
    cpus: list[int]
    numa: int
    gpu: str | None
    threads: int


def hosts_needed(hosts: Sequence[Host], spec: ClusterSpec) -> list[Host]:
    """Those that get workers. As in MPI, -n fills the slots in order."""
    hosts = [host._replace(slots=spec.per_node or host.slots) for host in hosts]
    if not spec.workers or not all(host.slots for host in hosts):
        return hosts[: spec.workers]
    needed, left = [], spec.workers
    for host in hosts:
        if slots := min(left, host.slots or 0):
            needed.append(host._replace(slots=slots))
            left -= slots
    if left:
        raise UsageError(
            f"{spec.workers} workers were asked for, and the hosts have {spec.workers - left} "
            "slots. Lower -n, or give more hosts or slots."
        )
    return needed


def place(hosts: Sequence[tuple[Host, Topology]], spec: ClusterSpec) -> list[Placement]:
    """`hosts` are those of `hosts_needed`."""
    machines = []
    for host, topology in hosts:
        with _naming(host, len(hosts)):
            cores, gpus = _allowed_cores(topology.cores, spec.cpus), _allowed_gpus(topology, spec)
        machines.append((host, replace(topology, cores=tuple(cores), gpus=tuple(gpus))))
    uses_gpus = any(topology.gpus for _, topology in machines)
    if spec.per_gpu and not uses_gpus:
        raise UsageError(
            "--per-gpu needs GPUs, and none is visible. On a cluster, ask for them with --gres, "
            "--ngpus or --pod-gpus. Or leave it out, to use CPUs."
        )
    counts = _counts(machines, spec)
    placements: list[Placement] = []
    for (host, topology), count in zip(machines, counts, strict=True):
        with _naming(host, len(hosts)):
            chosen = _chosen_gpus(topology.gpus, count, spec) if uses_gpus else []
        entries = [gpu.entry for gpu in chosen]
        if spec.gpus and counts == [1] and not spec.per_gpu:  # For MirroredStrategy.
            entries = [",".join(gpu.entry for gpu in topology.gpus)]
        most_threads = max(1, (topology.quota or len(topology.cores) * count) // count)
        for local_rank, share in enumerate(_shares(topology.cores, chosen, count, spec)):
            pinned = topology.cores if spec.no_bind or topology.is_shared else share
            placement = Placement(
                rank=len(placements),
                host=host.name,
                local_rank=local_rank,
                cpus=sorted(cpu for core in pinned for cpu in core.cpus),
                numa=share[0].numa,
                gpu=entries[local_rank] if entries else None,
                threads=spec.threads or min(len(share), most_threads),
            )
            placements.append(placement)
    return placements


@contextmanager
def _naming(host: Host, hosts: int) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{host.name}: {error}" if hosts > 1 else error) from None


def _allowed_cores(cores: Sequence[Core], wanted: Sequence[int] | None) -> list[Core]:
    if wanted is None:
        return list(cores)
    available = {cpu for core in cores for cpu in core.cpus}
    if missing := set(wanted) - available:
        raise UsageError(
            f"--cpus: {format_indices(missing)} cannot be used here. "
            f"Choose from {format_indices(available)}."
        )
    narrowed = (replace(core, cpus=tuple(c for c in core.cpus if c in wanted)) for core in cores)
    return [core for core in narrowed if core.cpus]


def _allowed_gpus(topology: Topology, spec: ClusterSpec) -> list[Gpu]:
    gpus, wanted = topology.gpus, spec.gpus
    if wanted and max(wanted) >= len(gpus):
        raise UsageError(
            f"--gpus: there is no GPU {max(wanted)}; {len(gpus)} are visible. They are counted "
            f"from 0 within {topology.gpu_mask}. Choose among those, or use --gpus none."
        )
    return list(gpus) if wanted is None else [gpus[position] for position in wanted]


def _chosen_gpus(gpus: Sequence[Gpu], workers: int, spec: ClusterSpec) -> list[Gpu]:
    """One for each worker."""
    needed = math.ceil(workers / spec.workers_per_gpu)
    if len(gpus) < needed:
        demand = f"{needed} GPUs with --per-gpu {spec.per_gpu}" if spec.per_gpu else "a GPU each"
        share = f", share GPUs with --per-gpu {math.ceil(workers / len(gpus))}" if gpus else ""
        raise UsageError(
            f"{workers} workers need {demand}, and there are {len(gpus)}. "
            f"Start fewer workers{share}, or use --gpus none to train on CPUs."
        )
    least_used = sorted(gpus, key=lambda gpu: gpu.claims)[:needed]
    chosen = [gpu for gpu in gpus if gpu in least_used]
    return [chosen[worker * needed // workers] for worker in range(workers)]


def _counts(machines: Sequence[tuple[Host, Topology]], spec: ClusterSpec) -> list[int]:
    if spec.per_socket:
        return [spec.per_socket * len({core.socket for core in t.cores}) for _, t in machines]
    if spec.workers and not all(host.slots for host, _ in machines):
        sizes = [len(t.gpus) or t.quota or len(t.cores) for _, t in machines]
        return _apportion(sizes, spec.workers)
    return [
        host.slots or len(t.gpus) * spec.workers_per_gpu or host.tasks or _cpu_workers(t)
        for host, t in machines
    ]


def _cpu_workers(topology: Topology) -> int:
    """Two workers per NUMA node, since several small thread pools beat one large one."""
    cores = topology.cores
    return min(topology.quota or len(cores), 2 * len({core.numa for core in cores}))


def _apportion(sizes: Sequence[int], workers: int) -> list[int]:
    """One worker each; every further one goes where it leaves the largest shares."""
    counts = [1] * len(sizes)
    for _ in range(workers - len(sizes)):
        counts[max(range(len(sizes)), key=lambda n: sizes[n] / (counts[n] + 1))] += 1
    return counts


def _shares(
    cores: Sequence[Core], gpus: Sequence[Gpu], workers: int, spec: ClusterSpec
) -> list[list[Core]]:
    demand = Counter(gpu.numa for gpu in gpus)
    near = {numa: [core for core in cores if core.numa == numa] for numa in demand}
    if gpus and all(len(near[numa]) >= count for numa, count in demand.items()):
        pools = {n: iter(_from_pool(near[n], count, spec.threads)) for n, count in demand.items()}
        return [next(pools[gpu.numa]) for gpu in gpus]
    if spec.per_socket:
        sockets = _grouped(cores, lambda core: core.socket)
        return [s for socket in sockets for s in _from_pool(socket, spec.per_socket, spec.threads)]
    return _from_pool(cores, workers, spec.threads)


def _from_pool(cores: Sequence[Core], workers: int, threads: int | None) -> list[list[Core]]:
    """Shares the cores that other clusters use least. With `threads`, it leaves the rest free."""
    by_use = sorted(cores, key=lambda core: core.claims)
    needed = by_use[: workers * (threads or 1)]
    least_used = [core for core in cores if core.claims <= needed[-1].claims]
    if threads and needed[0].claims < needed[-1].claims:
        least_used = sorted(needed)
    return [_first(share, threads) for share in _share(least_used, workers)]


def _first(share: list[Core], count: int | None) -> list[Core]:
    nodes = sorted(_grouped(share, lambda core: core.numa), key=len, reverse=True)
    return [core for node in nodes for core in node][:count]


def _grouped(cores: Sequence[Core], key: Callable[[Core], int]) -> list[list[Core]]:
    return [list(group) for _, group in groupby(sorted(cores, key=key), key)]


def _share(cores: Sequence[Core], workers: int) -> list[list[Core]]:
    if workers >= len(cores):
        return [[cores[worker * len(cores) // workers]] for worker in range(workers)]
    nodes = _grouped(cores, lambda core: core.numa)
    if workers < len(nodes):
        return [[core for node in group for core in node] for group in _split(nodes, workers)]
    counts = _apportion([len(node) for node in nodes], workers)
    return [part for node, count in zip(nodes, counts, strict=True) for part in _split(node, count)]


def _split(items: list, parts: int) -> list[list]:
    return [items[len(items) * i // parts : len(items) * (i + 1) // parts] for i in range(parts)]
