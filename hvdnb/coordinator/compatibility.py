"""Refuses hosts and containers whose software cannot form one job."""

from collections.abc import Mapping
from importlib import metadata

from hvdnb.agent.inventory import Inventory
from hvdnb.config.hosts import Host
from hvdnb.errors import ClusterError
from hvdnb.protocol.codec import PROTOCOL_VERSION
from hvdnb.toolchain import Mpi


def check_hosts(hosts: Mapping[Host, Inventory], needs_horovod: bool = True) -> None:
    first_host, first = next(iter(hosts.items()))
    hostnames: dict[str, str] = {}
    for host, inventory in hosts.items():
        if (twin := hostnames.setdefault(inventory.hostname, host.address)) != host.address:
            raise ClusterError(
                f"{twin} and {host.address} both call themselves {inventory.hostname}. "
                "Name each host once, and give different machines different host names."
            )
        if _name(inventory.software.mpi) != _name(first.software.mpi):
            raise ClusterError(
                f"{host.name} has {_name(inventory.software.mpi)}, and {first_host.name} has "
                f"{_name(first.software.mpi)}. Install the same environment on all hosts."
            )
        _check_workers_software(host.name, inventory, needs_horovod)


def _check_workers_software(host: str, inventory: Inventory, needs_horovod: bool) -> None:
    inside, outside = inventory.container_software, inventory.software
    software, place = inside or outside, f"The container on {host}" if inside else host
    if software.hvdnb != (own := metadata.version("hvdnb")):
        raise ClusterError(
            f"{place} has hvdnb {software.hvdnb}, and the notebook has {own}. "
            f"Install the same version for {software.python}."
        )
    if software.protocol != PROTOCOL_VERSION:
        raise ClusterError(
            f"{place} has another release of hvdnb than the notebook. "
            f"Install the notebook's for {software.python}."
        )
    if needs_horovod and not software.has_horovod:
        raise ClusterError(
            f"{place} has no Horovod. There, run `{software.python} -m hvdnb setup`."
        )
    if inside and _family(inside.mpi) != _family(outside.mpi):
        raise ClusterError(
            f"{place} has {_name(inside.mpi)}, which the host's launcher ({outside.mpi.mpiexec}, "
            f"{_name(outside.mpi)}) cannot start. Choose a matching one with --mpiexec PATH, or "
            "build the image with the host's MPI."
        )


def _name(mpi: Mpi) -> str:
    return f"{mpi.flavour} {mpi.version}"


def _family(mpi: Mpi) -> str:
    """MPICH and its descendants share one launch protocol. Open MPI's changes between majors."""
    return f"openmpi {mpi.version.partition('.')[0]}" if mpi.flavour == "openmpi" else "mpich"
