"""The options for Slurm."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hvdnb.config.option_values import parse_arguments, parse_text
from hvdnb.config.options import option
from hvdnb.launchers.scheduler_options import SchedulerOptions, check_size

if TYPE_CHECKING:
    from hvdnb.config.spec import ClusterSpec

# Any of these takes a new job, also inside another.
NEW_JOB_OPTIONS = ("partition", "time", "account", "constraint", "gres")


@dataclass(frozen=True)
class SlurmOptions(SchedulerOptions):
    """What `sbatch` is asked for."""

    partition: str | None = option(None, parse_text, "NAME", "Slurm: partition", is_common=True)
    constraint: str | None = option(None, parse_text, "FEATURES", "Slurm: node features")
    gres: str | None = option(
        None, parse_text, "gpu:2", "Slurm: generic resources per node", is_common=True
    )
    sbatch_args: tuple[str, ...] = option((), parse_arguments, "ARGS", "Slurm: more arguments")

    @property
    def gres_gpus(self) -> int:
        """How many GPUs --gres asks for on each node."""
        pattern = r"(?:^|,)(?:gres[:/])?gpu(?::[^:,]*?[^\d:,][^:,]*)?(?::(\d+))?(?=,|$)"
        return sum(int(count or 1) for count in re.findall(pattern, self.gres or ""))


def check(spec: "ClusterSpec") -> None:
    check_size(spec)
