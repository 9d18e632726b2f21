"""The launchers. A new one needs its package, a row here, and its options in `LauncherOptions`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any

from hvdnb.config.options import Options
from hvdnb.launchers.kubernetes import options as kubernetes
from hvdnb.launchers.pbs import options as pbs
from hvdnb.launchers.slurm import options as slurm
from hvdnb.launchers.ssh import options as ssh


@dataclass(frozen=True)
class Row:
    """What is known of a launcher without loading it."""

    title: str
    # Its class, as `package.module:Name` beneath this package.
    launcher: str
    options: type[Options] = Options
    # Takes the whole `ClusterSpec`, and raises for what the launcher cannot do.
    check: Callable[[Any], None] | None = None

    @property
    def option_names(self) -> tuple[str, ...]:
        return tuple(option.name for option in fields(self.options))


# Of those that take all the given options, the first is used.
LAUNCHERS = {
    "local": Row("this machine", "ssh.launcher:SshLauncher"),
    "ssh": Row("ssh hosts", "ssh.launcher:SshLauncher", ssh.SshOptions, ssh.check),
    "slurm": Row("Slurm", "slurm.launcher:BatchLauncher", slurm.SlurmOptions, slurm.check),
    "pbs": Row("PBS", "pbs.launcher:BatchLauncher", pbs.PbsOptions, pbs.check),
    "kubernetes": Row(
        "Kubernetes",
        "kubernetes.launcher:KubernetesLauncher",
        kubernetes.KubernetesOptions,
        kubernetes.check,
    ),
}


@dataclass(frozen=True)
class LauncherOptions(
    kubernetes.KubernetesOptions, pbs.PbsOptions, slurm.SlurmOptions, ssh.SshOptions
):
    """The options of all launchers. A dataclass lists the fields of its last base first."""


LAUNCHER_OPTIONS = tuple(option.name for option in fields(LauncherOptions))


def launchers_taking(names: Iterable[str]) -> list[str]:
    """Those that take all of these options. Options that belong to no launcher suit every one."""
    wanted = set(names) & set(LAUNCHER_OPTIONS)
    return [name for name, row in LAUNCHERS.items() if wanted <= set(row.option_names)]
