"""The ways to start one agent on each host."""

import os
from pathlib import Path

from hvdnb.config.spec import SLURM_OPTIONS, ClusterSpec
from hvdnb.launchers.base import Launcher
from hvdnb.launchers.kubernetes.launcher import KubernetesLauncher
from hvdnb.launchers.slurm import launcher
from hvdnb.launchers.ssh import SshLauncher


def choose_launcher(spec: ClusterSpec, folder: Path) -> Launcher:
    """Runs nothing yet."""
    if spec.uses_kubernetes:
        return KubernetesLauncher(spec, folder)
    if spec.hosts or spec.launcher == "local":
        return SshLauncher(spec, folder)
    allocation = launcher.Allocation.around(os.environ)
    if allocation and allocation.serves(spec):
        if spec.launcher or spec.module or not allocation.is_this_host_alone:
            return launcher.StepLauncher(spec, folder, allocation)
    elif spec.launcher or spec.given(*SLURM_OPTIONS):
        return launcher.BatchLauncher(spec, folder)
    return SshLauncher(spec, folder)
