"""The options for PBS."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hvdnb.config.option_values import parse_arguments, parse_text
from hvdnb.config.options import option
from hvdnb.config.values import parse_count
from hvdnb.errors import UsageError
from hvdnb.launchers.scheduler_options import SchedulerOptions, check_size

if TYPE_CHECKING:
    from hvdnb.config.spec import ClusterSpec

# Any of these takes a new job, also inside another.
NEW_JOB_OPTIONS = ("queue", "time", "account", "ngpus", "chunk", "qsub_args")
# With the options that set them.
_OWN_RESOURCES = {"ncpus": "--threads", "ngpus": "--ngpus", "mpiprocs": "--per-node"}


def _parse_chunk(value: object) -> str:
    resource = r"[A-Za-z][\w-]*=[\w.@/-]+"
    if not re.fullmatch(f"{resource}(:{resource})*", str(value), re.ASCII):
        raise UsageError(f"{value!r} is not a list of resources. Write it like mem=8gb:model=a.")
    for name in re.findall(r"([^:=]+)=", str(value)):
        if name in _OWN_RESOURCES:
            raise UsageError(f"hvdnb sets {name} itself. Use {_OWN_RESOURCES[name]}.")
    return str(value)


@dataclass(frozen=True)
class PbsOptions(SchedulerOptions):
    """What `qsub` is asked for."""

    queue: str | None = option(None, parse_text, "NAME", "PBS: queue", is_common=True)
    ngpus: int | None = option(None, parse_count, "N", "PBS: GPUs on each node", is_common=True)
    chunk: str | None = option(None, _parse_chunk, "mem=8gb", "PBS: more resources of each chunk")
    qsub_args: tuple[str, ...] = option((), parse_arguments, "ARGS", "PBS: more arguments")


def check(spec: "ClusterSpec") -> None:
    check_size(spec)
    if spec.per_socket and spec.given(*NEW_JOB_OPTIONS):
        raise UsageError(
            "PBS is asked for CPUs, not sockets. Replace --per-socket with --per-node."
        )
    if any(word in ("-I", "-J") or word.startswith("block=") for word in spec.qsub_args):
        raise UsageError("--qsub-args: the job cannot be interactive, an array, or blocking.")
