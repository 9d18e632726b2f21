"""The command that enters an Apptainer or Singularity image. mpiexec stays outside it."""

import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import UsageError
from hvdnb.placement.gpus import NVIDIA_MASK
from hvdnb.placement.topology import Topology


def find_runtime() -> str | None:
    return shutil.which("apptainer") or shutil.which("singularity")


def check_paths(spec: ClusterSpec) -> None:
    paths = [("--mount", mount.partition(":")[0]) for mount in spec.mount]
    for option, path in [("--container", str(spec.container)), *paths]:
        if path.startswith("/") and not os.path.exists(path):
            raise UsageError(f"{option}: {path} does not exist. Check the path.")


def borrows_environment(spec: ClusterSpec) -> bool:
    """Whether the container runs this Python environment, mounted, instead of one of its own."""
    if spec.python:
        return Path(spec.python).parent == Path(sys.executable).parent
    mounts = (mount.split(":") for mount in spec.mount)
    return any(src == dst and Path(sys.prefix).is_relative_to(src) for src, dst, *_ in mounts)


def container_command(
    runtime: str, spec: ClusterSpec, topology: Topology, needed: Iterable[str]
) -> list[str]:
    """It ends with the interpreter. `needed` are paths that the workers must see."""
    options = []
    if topology.gpus and spec.gpus != ():
        options.append("--nv" if topology.gpu_mask == NVIDIA_MASK else "--rocm")
    paths = [*needed, os.getcwd()]
    borrows = borrows_environment(spec)
    if borrows:
        paths += [sys.prefix, sys.base_prefix, str(Path(__file__).parents[1])]
    # The host's own /usr would hide the image's.
    own = (f"{path}:{path}" for path in paths if path not in ("/", "/usr", "/usr/local"))
    by_target = {mount.split(":")[1]: mount for mount in (*own, *spec.mount)}
    for _, mount in sorted(by_target.items()):  # A parent must not cover what is mounted in it.
        options += _mount_options(mount)
    python = spec.python or (sys.executable if borrows else "python3")
    options += ["--pwd", os.getcwd(), *spec.container_args]
    return [runtime, "exec", *options, str(spec.container), python]


def _mount_options(mount: str) -> list[str]:
    """--bind splits at commas. The newer --mount takes a CSV record."""
    if "," not in mount:
        return ["--bind", mount]
    source, target, *mode = mount.replace('"', '""').split(":")
    read_only = ",ro" if mode == ["ro"] else ""
    return ["--mount", f'type=bind,"src={source}","dst={target}"{read_only}']
