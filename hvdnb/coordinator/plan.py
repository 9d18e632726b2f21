"""From what the hosts have to what runs on them. A dry run prints this same plan."""

import os
import random
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hvdnb.agent.inventory import Inventory
from hvdnb.agent.messages import HostPlan
from hvdnb.agent.relay import RELAY
from hvdnb.agent.ticket import LOOPBACK
from hvdnb.config.hosts import Host
from hvdnb.config.spec import ClusterSpec
from hvdnb.coordinator import network
from hvdnb.errors import UsageError
from hvdnb.placement.layout import Placement, place
from hvdnb.protocol.rescue import rescue_limit
from hvdnb.protocol.worker_config import WorkerConfig
from hvdnb.system.processes import python_command
from hvdnb.toolchain.mpi import mpiexec

TUNED = {
    # By default Horovod's thread spins on the compute cores, and is slower than one process.
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "HOROVOD_CYCLE_TIME": "0.2",
    # Huge pages for tensors, where the system gives them only on request.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
HASH_SEED = "PYTHONHASHSEED"
_LAUNCHER_PORTS, _PORTS_BESIDE_WORKERS = 4, 16


@dataclass(frozen=True)
class LaunchPlan:
    """Where each rank runs, and the commands and variables that start them."""

    placements: list[Placement]
    hosts: list[HostPlan]
    # Runs on the first host.
    mpiexec: list[str]
    network: str | None
    # With --ports, those that are left to `mpiexec`.
    launcher_ports: range


def plan_launch(spec: ClusterSpec, hosts: Mapping[Host, Inventory], folder: Path) -> LaunchPlan:
    placements = place([(host, inventory.topology) for host, inventory in hosts.items()], spec)
    first = next(iter(hosts.values()))
    mpi, counts = first.software.mpi, Counter(placement.host for placement in placements)
    launcher_ports = _launcher_ports(spec)
    if len(hosts) == 1:
        command, networks = mpiexec.local_command(mpi, len(placements)), None
        addresses, transports = [LOOPBACK], [mpiexec.local_settings(mpi)]
    else:
        ports = network.choose_ports({h.name: i for h, i in hosts.items()}, spec.interface)
        addresses, networks = [str(p.address.ip) for p in ports], network.describe_networks(ports)
        ranks = {inventory.hostname: counts[host.name] for host, inventory in hosts.items()}
        command = mpiexec.network_command(mpi, ranks, RELAY, addresses[0])
        _check_port_count(spec, max(counts.values()))
        chosen = {name for inventory in hosts.values() for name in inventory.mpi_parameters}
        transports = [
            mpiexec.network_settings(mpi, port.interface, networks, inventory.has_fabric, chosen)
            | (mpiexec.port_settings(mpi, *spec.ports, launcher_ports) if spec.ports else {})
            for port, inventory in zip(ports, hosts.values(), strict=True)
        ]
    every_address = {address for inventory in hosts.values() for address in _addresses(inventory)}
    plans = []
    for (host, inventory), address, transport in zip(
        hosts.items(), addresses, transports, strict=True
    ):
        own = {placement.rank: placement for placement in placements if placement.host == host.name}
        config = WorkerConfig(
            spec=replace(spec, no_bind=spec.no_bind or inventory.topology.is_shared),
            size=len(placements),
            placements=own,
            gpu_mask=inventory.topology.gpu_mask,
            address=address,
            mpiexec=mpi.mpiexec,
            our_cycle_time="HOROVOD_CYCLE_TIME" not in os.environ | spec.environment,
            container=inventory.container,
            container_variables=_container_variables(spec, inventory),
            job_variables={},
            rescues=rescue_limit(spec.environment) > 0,
        )
        settings = inventory.software.mpi.environment | _settings(config)
        defaults = TUNED | transport
        if (
            inventory.container
        ):  # Ranks in different user namespaces cannot open each other's /proc.
            defaults["UCX_POSIX_USE_PROC_LINK"] = "n"
        if spec.uses_kubernetes and HASH_SEED not in os.environ:
            defaults[HASH_SEED] = hash_seed(spec)  # The pods are alike, and may have their own.
        elif HASH_SEED not in spec.environment:
            settings[HASH_SEED] = hash_seed(spec)
        peers = sorted(every_address - _addresses(inventory))
        plans.append(HostPlan(config, defaults, settings, peers))
    worker = python_command("hvdnb.worker", folder, python=first.software.python)
    return LaunchPlan(
        placements, plans, [*command, *spec.mpi_args, *worker], networks, launcher_ports
    )


def _launcher_ports(spec: ClusterSpec) -> range:
    """At random, since another cluster's launcher may be on the same host."""
    if not spec.ports:
        return range(0)
    first = random.SystemRandom().randint(spec.ports[0], spec.ports[1] + 1 - _LAUNCHER_PORTS)
    return range(first, first + _LAUNCHER_PORTS)


def _check_port_count(spec: ClusterSpec, workers: int) -> None:
    """MPI would wait for ever for a rank that has found no port."""
    needed = _PORTS_BESIDE_WORKERS + 2 * workers
    if spec.ports and spec.ports[1] - spec.ports[0] + 1 < needed:
        raise UsageError(
            f"{workers} workers on a host may need {needed} ports. Give --ports a wider range."
        )


def hash_seed(spec: ClusterSpec) -> str:
    """One for all ranks and all starts, so that a vocabulary made from a set has one order."""
    inherited = os.environ.get(HASH_SEED, "")
    return spec.environment.get(HASH_SEED, inherited if inherited.isdecimal() else "0")


def controller_command(folder: Path, address: str, ports: Sequence[int] = ()) -> list[str]:
    command = python_command("hvdnb.coordinator.controller", folder)
    return command if address == LOOPBACK else [*command, address, *map(str, ports)]


def _addresses(inventory: Inventory) -> set[str]:
    return {address.partition("/")[0] for address in inventory.interfaces}


def _settings(config: WorkerConfig) -> dict[str, str]:
    spec, settings = config.spec, config.spec.framework_variables
    # One device per rank would break the tutorials' `gpus[hvd.local_rank()]`.
    gpus = [placement.gpu for placement in config.placements.values() if placement.gpu]
    if gpus or spec.gpus is not None:
        settings[config.gpu_mask] = ",".join(dict.fromkeys(gpus))
    return settings


def _container_variables(spec: ClusterSpec, inventory: Inventory) -> dict[str, str]:
    if (inside := inventory.container_software) is None:
        return {}
    variables = {"MPI4PY_LIBMPI": inside.mpi.library}
    if "LD_LIBRARY_PATH" in spec.environment:  # It is not passed on, and cannot be set late.
        prefix = "SINGULARITYENV_" if inventory.container[0].endswith("ity") else "APPTAINERENV_"
        # Apptainer evaluates the value as a shell would, between double quotes.
        path = re.sub(r'([\\$`"])', r"\\\1", spec.environment["LD_LIBRARY_PATH"])
        variables[f"{prefix}LD_LIBRARY_PATH"] = path
    return variables
