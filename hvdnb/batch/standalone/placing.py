"""Cores and a GPU for a rank whose host, and perhaps whose binding, another launcher has chosen."""

import os
from collections.abc import Sequence
from dataclasses import replace

from hvdnb.config.hosts import Host
from hvdnb.config.spec import ClusterSpec
from hvdnb.placement.layout import Placement, place
from hvdnb.placement.topology import Topology
from hvdnb.worker.pinning import pin


def place_rank(rank: int, machines: Sequence[tuple[str, Topology]], spec: ClusterSpec) -> Placement:
    """`machines` are each rank's host, and what it sees there. Ranks share what they all see."""
    host, own = machines[rank]
    neighbours = {n: seen for n, (name, seen) in enumerate(machines) if name == host}

    def among(ranks: list[int], topology: Topology, spec: ClusterSpec) -> Placement:
        return place([(Host(host, len(ranks)), topology)], spec)[ranks.index(rank)]

    same_cores = [n for n, seen in neighbours.items() if seen.cores == own.cores]
    same_gpus = [n for n, seen in neighbours.items() if seen.gpus == own.gpus]
    placement = among(same_gpus, own, spec)
    if same_cores != same_gpus:
        cores = among(same_cores, replace(own, gpus=()), replace(spec, gpus=None))
        placement = replace(cores, gpu=placement.gpu)
    return replace(placement, rank=rank, local_rank=list(neighbours).index(rank))


def settle(
    placement: Placement, placements: Sequence[Placement], topology: Topology, spec: ClusterSpec
) -> None:
    """Pins this process, and sets what TensorFlow and Horovod read as they load."""
    pin(placement, spec)
    gpus = [other.gpu for other in placements if other.host == placement.host and other.gpu]
    visible = {gpu.entry for gpu in topology.gpus}
    # As for a notebook's workers, local rank N has the Nth device, unless it cannot see them all.
    if len(set(gpus)) < len(gpus) or not set(gpus) <= visible or "MIG-" in (placement.gpu or ""):
        gpus = [placement.gpu or ""]
    if gpus or spec.gpus is not None:
        os.environ[topology.gpu_mask] = ",".join(gpus)
    os.environ.update(spec.framework_variables)
