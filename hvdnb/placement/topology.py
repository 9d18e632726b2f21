"""The cores and GPUs that a process may use on one host."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from hvdnb.config.values import parse_indices
from hvdnb.placement.gpus import NVIDIA_MASK, Gpu, visible_gpus
from hvdnb.placement.quota import cpu_quota


@dataclass(frozen=True, order=True)
class Core:
    """A physical core; `cpus` are its hyperthreads."""

    socket: int
    numa: int
    cpus: tuple[int, ...]
    # How many other clusters use it.
    claims: int = 0


@dataclass(frozen=True)
class Topology:
    """One host's cores and GPUs."""

    cores: tuple[Core, ...]
    gpus: tuple[Gpu, ...] = ()
    # The variable that takes the GPUs' entries.
    gpu_mask: str = NVIDIA_MASK
    # How many of the cores may be busy at once, if not all.
    quota: int | None = None
    # Whether unseen neighbours, as a node's other pods, would pin themselves to the same cores.
    is_shared: bool = False

    def limited_to(self, cpus: float) -> "Topology":
        """For a job or pod that has been given this many CPUs, and may see all of its node's."""
        if sum(len(core.cpus) for core in self.cores) <= cpus:
            return self
        quota = min(max(1, int(cpus)), self.quota or len(self.cores))
        return replace(self, quota=quota, is_shared=True)


def cores_of(cpus: Iterable[tuple[int, int, int, int]]) -> tuple[Core, ...]:
    """From each CPU's number, socket, NUMA node and core."""
    threads = defaultdict(list)
    for cpu, socket, numa, core in sorted(cpus):
        threads[socket, numa, core].append(cpu)
    return tuple(sorted(Core(s, numa, tuple(cpus)) for (s, numa, _), cpus in threads.items()))


def local_topology(environment: Mapping[str, str] = os.environ) -> Topology:
    cpus = os.sched_getaffinity(0)
    cores = cores_of((cpu, *_locate(cpu)) for cpu in cpus)
    quotas = [cpu_quota()]
    # Not every Slurm confines a job to its CPUs. It counts hyperthreads.
    if (allocated := environment.get("SLURM_CPUS_ON_NODE", "")).isdecimal():
        quotas.append(int(allocated) * len(cores) / len(cpus))
    quota = min((max(1, int(q)) for q in quotas if q and q < len(cores)), default=None)
    return Topology(cores, *visible_gpus(environment), quota)


def _locate(cpu: int) -> tuple[int, int, int]:
    """The socket, NUMA node and first hyperthread of a CPU's core."""
    folder = Path(f"/sys/devices/system/cpu/cpu{cpu}")
    try:
        socket = int((folder / "topology/physical_package_id").read_text())
        siblings = parse_indices((folder / "topology/thread_siblings_list").read_text())
    except (OSError, ValueError):  # Some sandboxes hide the topology.
        return 0, 0, cpu
    numa = next((int(node.name[4:]) for node in folder.glob("node[0-9]*")), 0)
    return socket, numa, siblings[0]
