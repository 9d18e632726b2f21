"""The options for Slurm."""

import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hvdnb.config.option_values import parse_arguments, parse_text
from hvdnb.config.options import option
from hvdnb.config.values import parse_size
from hvdnb.errors import UsageError
from hvdnb.launchers.scheduler_options import SchedulerOptions, check_size

if TYPE_CHECKING:
    from hvdnb.config.spec import ClusterSpec

# Any of these takes a new job, also inside another.
NEW_JOB_OPTIONS = ("partition", "time", "account", "constraint", "gres", "mem")
_SHORT_FLAGS = {
    "a": "array",
    "B": "extra-node-info",
    "c": "cpus-per-task",
    "G": "gpus",
    "n": "ntasks",
}
_LEAST_MEGABYTES = 100


def _parse_memory(value: object) -> str:
    """In Slurm's form, in which a bare number is megabytes, and 0 is all of a node's."""
    text = str(value).strip().lower()
    if text in ("0", "all"):
        return "0"
    try:
        size = parse_size(f"{text}m" if text.isdecimal() else re.sub("i$", "", text))
    except UsageError:
        size = 0
    megabytes = math.ceil(size / 1024**2)
    if megabytes < _LEAST_MEGABYTES:
        raise UsageError(f"{value!r} is not enough memory. Write it like 32G, 500M or all.")
    return f"{megabytes}M" if megabytes % 1024 else f"{megabytes // 1024}G"


def count_gpus(resources: str) -> int:
    """In a list such as `gpu:3090:2,tmp:5`. A number in the last place is a count, else a type."""
    count = 0
    for resource in resources.split(","):
        name, *fields = re.sub(r"^gres[:/]|\(.*", "", resource).replace("=", ":").split(":")
        if name == "gpu":
            count += int(fields[-1]) if fields and fields[-1].isdecimal() else 1
    return count


@dataclass(frozen=True)
class SlurmOptions(SchedulerOptions):
    """What `sbatch` is asked for."""

    partition: str | None = option(None, parse_text, "NAME", "Slurm: partition", is_common=True)
    constraint: str | None = option(None, parse_text, "FEATURES", "Slurm: node features")
    gres: str | None = option(
        None, parse_text, "gpu:2", "Slurm: generic resources per node", is_common=True
    )
    mem: str | None = option(None, _parse_memory, "32G", "Slurm: memory per node")
    sbatch_args: tuple[str, ...] = option((), parse_arguments, "ARGS", "Slurm: more arguments")

    @property
    def sbatch_flags(self) -> dict[str, str]:
        """What --sbatch-args sets, by long name."""
        flags = {}
        for word, following in zip(self.sbatch_args, [*self.sbatch_args[1:], ""], strict=False):
            if word.startswith("--"):
                name, _, value = word[2:].partition("=")
                flags[name] = value or following
            elif word.startswith("-") and word[1:2] in _SHORT_FLAGS:
                flags[_SHORT_FLAGS[word[1]]] = word[2:] or following
        return flags

    @property
    def gres_gpus(self) -> int:
        """How many GPUs are asked for on each node."""
        flags = self.sbatch_flags
        if per_node := flags.get("gpus-per-node"):
            return sum(count_gpus(f"gpu:{kind}") for kind in per_node.split(","))
        return count_gpus(flags.get("gres") or self.gres or "")


def check(spec: "ClusterSpec") -> None:
    check_size(spec)
