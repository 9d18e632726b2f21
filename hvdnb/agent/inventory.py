"""What a host has. Run as a program, it prints the software that a container has."""

import socket
import sys
import sysconfig
from dataclasses import dataclass, field
from importlib import metadata
from ipaddress import IPv4Interface
from pathlib import Path

import psutil

from hvdnb.placement.topology import Topology
from hvdnb.protocol import codec
from hvdnb.protocol.codec import PROTOCOL_VERSION
from hvdnb.toolchain import Mpi, find_mpi
from hvdnb.toolchain.environment import installed_horovod

SOFTWARE_LINE = "hvdnb-software: "


@dataclass(frozen=True)
class Software:
    """What one Python environment has installed."""

    hvdnb: str
    python: str
    has_horovod: bool
    mpi: Mpi
    protocol: int = 1
    python_version: str = ""

    @classmethod
    def here(cls, mpiexec: str | None) -> "Software":
        has_horovod = installed_horovod() is not None
        mpi = find_mpi(mpiexec)
        release, python = metadata.version("hvdnb"), sysconfig.get_python_version()
        return cls(release, sys.executable, has_horovod, mpi, PROTOCOL_VERSION, python)


@dataclass(frozen=True)
class Inventory:
    """What an agent has found on its host."""

    hostname: str
    # Private to the cluster, for its workers' configuration and logs.
    folder: str
    topology: Topology
    # Each address with its prefix length, and its interface.
    interfaces: dict[str, str]
    # The coordinator's address that this host reaches, and the one that it sends from.
    coordinator_address: str
    own_address: str
    has_fabric: bool
    software: Software
    # The command that enters the container, and what is in there.
    container: list[str]
    container_software: Software | None
    # Open MPI's parameters for choosing a network that are set there.
    mpi_parameters: list[str] = field(default_factory=list)


def local_interfaces() -> dict[str, str]:
    """The IPv4 addresses that other hosts might reach."""
    states = psutil.net_if_stats()
    found = (
        (IPv4Interface(f"{entry.address}/{entry.netmask or 32}"), name)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and (name not in states or "up" in states[name].flags)
    )
    return {str(address): name for address, name in found if not address.is_loopback}


def source_address(destination: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((destination, 9))  # This only looks the route up.
        return probe.getsockname()[0]


def has_fabric() -> bool:
    return any(Path("/sys/class/infiniband").glob("*"))


if __name__ == "__main__":
    print(SOFTWARE_LINE + codec.encode(Software.here(None)))
