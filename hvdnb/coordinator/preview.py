"""A plan made without starting anything. Other hosts are taken to be like this one."""

import math
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from ipaddress import IPv4Interface
from pathlib import Path

from hvdnb.agent import apptainer
from hvdnb.agent.inventory import Inventory, Software, has_fabric
from hvdnb.agent.survey import container_paths
from hvdnb.agent.ticket import LOOPBACK
from hvdnb.config.hosts import Host
from hvdnb.config.spec import ClusterSpec
from hvdnb.coordinator.plan import controller_command, plan_launch
from hvdnb.launchers.base import Launcher
from hvdnb.launchers.choice import choose_launcher
from hvdnb.placement.claims import with_claims
from hvdnb.placement.gpus import Gpu, visible_gpus
from hvdnb.placement.layout import Placement, place
from hvdnb.placement.topology import Core, Topology, local_topology
from hvdnb.system.processes import python_command

# From the range for documentation. They stand for what is found once the hosts have answered.
_NETWORK = IPv4Interface("192.0.2.0/8")
_INTERFACE = "INTERFACE"


def assumed_topology(spec: ClusterSpec, launcher: Launcher, cores: Sequence[Core] = ()) -> Topology:
    variables = os.environ | spec.environment
    if not (launcher.is_remote or cores):
        return with_claims(local_topology(variables))
    topology = (
        Topology(tuple(cores), *visible_gpus(variables)) if cores else local_topology(variables)
    )
    # A login node need not have the GPUs that are asked for.
    asked = launcher.assumed_gpus()
    wanted = asked or max(spec.gpus or [-1]) + 1
    if spec.per_gpu and not (wanted or spec.uses_kubernetes):
        wanted = math.ceil((spec.per_node or spec.workers or 1) / spec.per_gpu)
    if asked or spec.uses_kubernetes or not topology.gpus:
        topology = replace(topology, gpus=tuple(Gpu(str(index)) for index in range(wanted)))
    return topology


def preview_placements(spec: ClusterSpec, cores: Sequence[Core] = ()) -> list[Placement]:
    launcher = choose_launcher(spec, Path())
    topology = assumed_topology(spec, launcher, cores)
    hosts = launcher.assumed_hosts()
    return place([(host, launcher.usable(host.name, topology)) for host in hosts], spec)


def dry_run(spec: ClusterSpec, folder: Path) -> tuple[list[Placement], str]:
    """The commands as a shell script. Values given with --env may be secrets, and are left out."""
    launcher = choose_launcher(spec, folder)
    hosts = _assumed_inventories(spec, launcher, folder)
    plan = plan_launch(replace(spec, interface=None), hosts, folder)
    first = plan.hosts[0]
    defaults = {name: value for name, value in first.defaults.items() if name not in os.environ}
    environment = defaults | dict.fromkeys(spec.environment, "...") | first.settings
    lines = ["# One agent on each host, which runs the commands below.", launcher.describe()]
    if launcher.is_remote:
        lines.append(
            "# Cores and GPUs are assumed here. They, the network (ADDRESS, INTERFACE) and each "
            "host's\n# own FOLDER are settled when the hosts have answered."
        )
    lines += [f"export {name}={shlex.quote(value)}" for name, value in environment.items()]
    lines.append(
        f"{shlex.join(controller_command(folder, 'ADDRESS' if launcher.is_remote else LOOPBACK))} &"
    )
    if container := first.config.container:
        boot = python_command("hvdnb.worker.boot", next(iter(hosts.values())).folder, "RANK")
        lines += [
            "# Each rank, once pinned, goes on as:",
            f"#   {shlex.join(container + boot[1:])}",
        ]
    address = first.config.address if len(hosts) > 1 else None
    lines.append(shlex.join("ADDRESS" if word == address else word for word in plan.mpiexec))
    return plan.placements, "\n".join(lines)


def _assumed_inventories(
    spec: ClusterSpec, launcher: Launcher, folder: Path
) -> dict[Host, Inventory]:
    topology = assumed_topology(spec, launcher)
    folder = Path("FOLDER") if launcher.is_remote else folder
    python = sys.executable if spec.container else spec.python or sys.executable
    software = replace(Software.here(spec.mpiexec), python=python)
    container = []
    if spec.container:
        runtime, paths = apptainer.find_runtime() or "apptainer", container_paths(spec, folder)
        container = apptainer.container_command(runtime, spec, topology, paths)
    return {
        host: Inventory(
            hostname=host.name,
            folder=str(folder),
            topology=launcher.usable(host.name, topology),
            interfaces={f"{_NETWORK.ip + number}/8": spec.interface or _INTERFACE},
            coordinator_address=str(_NETWORK.ip),
            own_address=str(_NETWORK.ip + number),
            has_fabric=has_fabric(),
            software=software,
            container=container,
            container_software=None,
        )
        for number, host in enumerate(launcher.assumed_hosts(), start=1)
    }
