"""The one place that calls Slurm's commands, and reads what they print."""

import re
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from hvdnb.errors import ClusterError, EndReason
from hvdnb.protocol.endings import Ending
from hvdnb.system.logs import log

_TIMEOUT_SECONDS = 60
WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SUSPENDED")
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


class JobStatus(NamedTuple):
    """What squeue says of a job."""

    state: str
    reason: str = ""
    nodes: str = ""
    seconds_left: int | None = None

    @property
    def is_over(self) -> bool:
        return self.state not in (
            *WAITING,
            "RUNNING",
            "COMPLETING",
            "RESIZING",
            "SIGNALING",
            "STOPPED",
        )

    @property
    def asks_too_much(self) -> bool:
        """Slurm queues such a job, in case an administrator changes the limits."""
        return bool(
            re.match(
                r"Partition(Config|NodeLimit|TimeLimit)|BadConstr|\w*Max\w*PerJob", self.reason
            )
        )

    def ending(self, job: str) -> Ending | None:
        """If Slurm has ended the job."""
        state = "TIMEOUT" if self.reason == "TimeLimit" else self.state
        if state not in _ENDINGS:
            return None
        reason, words = _ENDINGS[state]
        return Ending(reason, f"Slurm job {job} {words}.")


def _run(command: list[str], environment: Mapping[str, str], text: str = "") -> str:
    log.debug("running %s", command[0])
    try:
        done = subprocess.run(
            command,
            input=text,
            env=environment,
            capture_output=True,
            errors="surrogateescape",
            timeout=_TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise ClusterError(
            f"{command[0]} is not on PATH. Run the notebook on a login node of the Slurm cluster, "
            "or leave out Slurm's options to start the workers here."
        ) from None
    except subprocess.TimeoutExpired:
        raise ClusterError(f"{command[0]} did not answer. Is Slurm's controller up?") from None
    if done.returncode:
        raise ClusterError(done.stderr.strip() or f"{command[0]} exited with {done.returncode}.")
    return done.stdout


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
        return JobStatus("UNKNOWN") if "Invalid job id" in str(error) else None
    if not (match := re.search(r"^([A-Z_]+)\|(.*?)\|(.*?)\|(.*)$", output, re.MULTILINE)):
        return JobStatus("UNKNOWN")
    return JobStatus(match[1], match[4], match[2], _seconds(match[3]))


def cancel(job: str, environment: Mapping[str, str]) -> None:
    _run(["scancel", "--quiet", job], environment)


def _seconds(text: str) -> int | None:
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
