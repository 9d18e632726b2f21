"""The one place that calls Slurm's commands, and reads what they print."""

import re
import time
from collections.abc import Mapping
from functools import partial

from hvdnb.config.hosts import Host, expand_nodes
from hvdnb.errors import ClusterError, EndReason
from hvdnb.launchers.scheduler import JobStatus, run_command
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
        "ran out of memory. Ask for more with --sbatch-args=--mem=SIZE",
    ),
}

_run = partial(run_command, "Slurm")


def submit(command: list[str], script: str, environment: Mapping[str, str]) -> str:
    # A site's plug-ins may print more than the id.
    output = _run(command, environment, script)
    if not (ids := re.findall(r"^(\d+)(?:;\S+)?$", output, re.MULTILINE)):
        raise ClusterError(f"sbatch named no job:\n{output.strip()}")
    return ids[-1]


def rehearse(command: list[str], script: str, environment: Mapping[str, str]) -> None:
    _run([*command, "--test-only"], environment, script)


def status(job: str, environment: Mapping[str, str]) -> JobStatus | None:
    """None if Slurm does not answer just now."""
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T|%N|%L|%r"]
    try:
        output = _run(command, environment)
    except ClusterError as error:
        return JobStatus("over", "UNKNOWN") if "Invalid job id" in str(error) else None
    return read_status(job, output)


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
        return JobStatus("running", state, [Host(node) for node in expand_nodes(nodes)], ends_at)
    if state in ("RESIZING", "SIGNALING", "STOPPED"):
        return JobStatus("other", state)
    ending = None
    if known := _ENDINGS.get("TIMEOUT" if reason == "TimeLimit" else state):
        ending = Ending(known[0], f"Slurm job {job} {known[1]}.")
    return JobStatus("ending" if state == "COMPLETING" else "over", state, ending=ending)


def cancel(job: str, environment: Mapping[str, str]) -> None:
    _run(["scancel", "--quiet", job], environment)


def _seconds(text: str) -> int | None:
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
