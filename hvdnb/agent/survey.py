"""Makes a host's private folder, and takes its inventory."""

import os
import re
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hvdnb.agent import apptainer
from hvdnb.agent.inventory import (
    SOFTWARE_LINE,
    Inventory,
    Software,
    has_fabric,
    local_interfaces,
    source_address,
)
from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import ClusterError, UsageError
from hvdnb.placement.topology import Topology, local_topology
from hvdnb.protocol import codec
from hvdnb.system.processes import python_command
from hvdnb.toolchain.mpi.guard import build_guard_library, guard_library


def make_host_folder() -> Path:
    """On the host's own disk. The relay runs from it, by way of PATH."""
    places = [tempfile.gettempdir(), "/var/tmp", "/dev/shm", os.path.expanduser("~")]
    for place in places:
        with suppress(OSError):
            if ":" not in place and not os.statvfs(place).f_flag & os.ST_NOEXEC:
                return Path(tempfile.mkdtemp(prefix="hvdnb-", dir=place))
    raise ClusterError(f"None of {', '.join(places)} can hold a script. Set TMPDIR on that host.")


def survey(
    spec: ClusterSpec, folder: Path, coordinator_address: str, run: Callable[[list[str]], str]
) -> Inventory:
    """`run` gives a command's output."""
    build_guard_library()
    topology = local_topology()
    container = _container(spec, topology, folder) if spec.container else []
    return Inventory(
        hostname=socket.gethostname(),
        folder=str(folder),
        topology=topology,
        interfaces=local_interfaces(),
        coordinator_address=coordinator_address,
        own_address=source_address(coordinator_address),
        has_fabric=has_fabric(),
        software=Software.here(spec.mpiexec),
        container=container,
        container_software=_software_inside(container, spec, run) if container else None,
    )


def container_paths(spec: ClusterSpec, folder: Path) -> list[str]:
    guard = guard_library() if spec.strategy == "tf" else None
    # MPI's launcher keeps the files by which ranks find it in the temporary folder.
    return [str(path) for path in (folder, tempfile.gettempdir(), guard) if path]


def _container(spec: ClusterSpec, topology: Topology, folder: Path) -> list[str]:
    if (runtime := apptainer.find_runtime()) is None:
        raise UsageError(
            "Neither apptainer nor singularity is on PATH. Install one, or add its folder with "
            "--env PATH=... or, under Slurm, --module."
        )
    apptainer.check_paths(spec)
    return apptainer.container_command(runtime, spec, topology, container_paths(spec, folder))


def _software_inside(
    container: list[str], spec: ClusterSpec, run: Callable[[list[str]], str]
) -> Software:
    output = run([*container, *python_command("hvdnb.agent.inventory")[1:]])
    for line in output.splitlines():
        if line.startswith(SOFTWARE_LINE):
            return codec.decode(line.removeprefix(SOFTWARE_LINE), Software)
    words = re.sub(r"\x1b\[[0-9;]*m", "", output).strip()[-1500:]
    if not re.search(rf"Traceback|No module named|{re.escape(container[-1])}", words):
        remedy = "Try --container-args=--userns."
        if "://" in str(spec.container):
            remedy += (
                f" On a host without the internet, give the file that `apptainer pull "
                f"{spec.container}` makes elsewhere."
            )
        raise ClusterError(f"Apptainer fails:\n{words}\n{remedy}")
    raise ClusterError(
        f"{container[-1]} cannot run hvdnb in {spec.container}:\n{words}\n"
        "The image needs hvdnb and its MPI; --python names the interpreter that has them. To use "
        "the notebook's environment instead, --mount it."
    )
