"""The one place that calls Slurm's commands, and reads what they print."""

import re
import time
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from hvdnb.config.hosts import Host, expand_nodes
from hvdnb.errors import ClusterError, EndReason
from hvdnb.launchers.scheduler import JobStatus, run_command
from hvdnb.launchers.slurm.options import count_gpus
from hvdnb.protocol.endings import Ending

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SUSPENDED")
# Slurm queues such a job, in case an administrator changes the limits.
_ASKS_TOO_MUCH = r"Partition(Config|NodeLimit|TimeLimit)|BadConstr|\w*Max\w*PerJob"
_ENDINGS = {
    "TIMEOUT": (
        EndReason.TIME_LIMIT,
        "reached its time limit. Ask for more with --time, and save with checkpoint=",
    ),
    "DEADLINE": (EndReason.TIME_LIMIT, "passed its deadline"),
    "CANCELLED": (EndReason.CANCELLED, "was cancelled"),
    "PREEMPTED": (EndReason.EVICTED, "was preempted by another job"),
    "NODE_FAIL": (EndReason.HOST_LOST, "lost a node"),
    "BOOT_FAIL": (EndReason.HOST_LOST, "got a node that did not boot"),
    "OUT_OF_MEMORY": (
        EndReason.EVICTED,
        "ran out of memory. Ask for more with --mem",
    ),
}

_run = partial(run_command, "Slurm")


class JobId(NamedTuple):
    """Where a site has several clusters, each numbers its own jobs."""

    number: str
    cluster: str = ""

    @property
    def cluster_option(self) -> list[str]:
        return [f"--clusters={self.cluster}"] if self.cluster else []


def submit(command: list[str], script: str, environment: Mapping[str, str]) -> JobId:
    # A site's plug-ins may print more than the id.
    output = _run(command, environment, script)
    if not (ids := re.findall(r"^(\d+)(?:;(\S+))?$", output, re.MULTILINE)):
        raise ClusterError(f"sbatch named no job:\n{output.strip()}")
    return JobId(*ids[-1])


def rehearse(command: list[str], script: str, environment: Mapping[str, str]) -> int:
    """Returns how many CPUs the job would get, or 0 if Slurm does not say."""
    said = _run([*command, "--test-only"], environment, script, with_remarks=True)
    return int(match[1]) if (match := re.search(r"using (\d+) processors", said)) else 0


def status(job: JobId, environment: Mapping[str, str]) -> JobStatus | None:
    """None if Slurm does not answer just now."""
    command = ["squeue", *job.cluster_option, f"--jobs={job.number}"]
    command += ["--noheader", "--states=all", "--format=%T|%N|%L|%r"]
    try:
        output = _run(command, environment)
    except ClusterError as error:
        return JobStatus("over", "UNKNOWN") if "Invalid job id" in str(error) else None
    return read_status(job.number, output)


def read_status(job: str, output: str) -> JobStatus:
    if not (match := re.search(r"^([A-Z_]+)\|(.*?)\|(.*?)\|(.*)$", output, re.MULTILINE)):
        return JobStatus("over", "UNKNOWN")
    state, nodes, time_left, reason = match.groups()
    if state in _WAITING:
        if reason != "None":
            state += f" ({reason})"
        if re.match(_ASKS_TOO_MUCH, reason):
            state += ". It asks for more than is allowed: interrupt, and ask for less."
        return JobStatus("queued", state)
    if state == "RUNNING":
        left = _seconds(time_left)
        ends_at = None if left is None else round(time.time()) + left
        hosts = [Host(node) for node in expand_nodes(nodes)]
        return JobStatus("running", state, hosts, ends_at, is_in_prolog=reason == "Prolog")
    if state in ("RESIZING", "SIGNALING", "STOPPED"):
        return JobStatus("other", state)
    ending = None
    if known := _ENDINGS.get("TIMEOUT" if reason == "TimeLimit" else state):
        ending = Ending(known[0], f"Slurm job {job} {known[1]}.")
    return JobStatus("ending" if state == "COMPLETING" else "over", state, ending=ending)


def cancel(job: JobId, environment: Mapping[str, str]) -> None:
    _run(["scancel", *job.cluster_option, "--quiet", job.number], environment)


def gpus_by_node(job: JobId, environment: Mapping[str, str]) -> dict[str, int]:
    command = ["scontrol", *job.cluster_option, "--details", "show", "job", job.number]
    # An array's last task has the number of the whole array, whose other tasks are shown too.
    shown = _run(command, environment).split("\nJobId=")
    own = (text for text in shown if text.removeprefix("JobId=").startswith(f"{job.number} "))
    return read_gpus(next(own, ""))


def read_gpus(output: str) -> dict[str, int]:
    return {
        node: count_gpus(gres)
        for nodes, gres in re.findall(r"^ +Nodes=(\S+) .*\bGRES=(\S*)", output, re.MULTILINE)
        for node in expand_nodes(nodes)
    }


def _seconds(text: str) -> int | None:
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
