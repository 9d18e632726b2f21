"""The one place that calls PBS's commands, and reads what they print."""

import re
import time
from collections import Counter
from contextlib import suppress
from functools import partial

from hvdnb.config.hosts import Host
from hvdnb.errors import ClusterError, EndReason
from hvdnb.launchers.scheduler import JobStatus, run_command
from hvdnb.protocol.endings import Ending

_WAITING = {"Q": "queued", "H": "held", "W": "waiting", "T": "being moved", "S": "suspended"}
_OUT_OF_MEMORY = (EndReason.EVICTED, "ran out of memory. Ask for more with --chunk mem=SIZE")
_LOST_A_NODE = (EndReason.HOST_LOST, "lost a node")
_DELETED = (EndReason.CANCELLED, "was deleted")
# By Exit_status: PBS's own are negative, and 256 plus a signal is a killed script's.
_ENDINGS = {
    "-29": (
        EndReason.TIME_LIMIT,
        "reached its time limit. Ask for more with --time, and save with checkpoint=",
    ),
    "-27": _OUT_OF_MEMORY,
    "-26": _OUT_OF_MEMORY,
    "-20": _LOST_A_NODE,
    "-14": _LOST_A_NODE,
    "265": _DELETED,
    "271": _DELETED,
}

_run = partial(run_command, "PBS")


def submit(command: list[str], script: str) -> str:
    # A site's hooks may print more than the id.
    output = _run(command, text=script)
    if not (ids := re.findall(r"^\d+(?:\.\S+)?$", output, re.MULTILINE)):
        raise ClusterError(f"qsub named no job:\n{output.strip()}")
    return ids[-1]


def cancel(job: str) -> None:
    try:
        _run(["qdel", job])
    except ClusterError as error:
        if not re.search("Unknown Job Id|Job has finished|invalid for state", str(error)):
            raise


def attributes(job: str) -> dict[str, str] | None:
    """Empty if PBS has forgotten the job, and None if it does not answer just now."""
    # A server without job history refuses -x, so that is used only when PBS asks for it.
    for command in (["qstat", "-f", job], ["qstat", "-x", "-f", job]):
        try:
            return read_attributes(_run(command))
        except ClusterError as error:
            if "Unknown Job Id" in str(error):
                return {}
            if "Job has finished" not in str(error):
                break
    return None


def read_attributes(output: str) -> dict[str, str]:
    """qstat folds a long value onto lines that start with a tab."""
    return dict(re.findall(r"^ +([\w.]+) = (.*)$", output.replace("\n\t", ""), re.MULTILINE))


def read_status(job: str, found: dict[str, str]) -> JobStatus:
    state = found.get("job_state", "")
    if state in _WAITING:
        comment = f" ({found['comment']})" if "comment" in found else ""
        return JobStatus("queued", _WAITING[state] + comment)
    if state == "R":
        chunks = Counter(host for host, _ in _chunks(found))
        hosts = [Host(host, tasks=count) for host, count in chunks.items()]
        return JobStatus("running", "running", hosts, _ends_at(found))
    if state not in ("E", "F", ""):
        return JobStatus("other", state)
    known = _ENDINGS.get(found.get("Exit_status", ""))
    if state == "F" and "Exit_status" not in found:  # It never ran.
        known = _DELETED
    ending = Ending(known[0], f"PBS job {job} {known[1]}.") if known else None
    return JobStatus("ending" if state == "E" else "over", "finished", ending=ending)


def cpus_by_host(found: dict[str, str]) -> Counter[str]:
    cpus: Counter[str] = Counter()
    for host, count in _chunks(found):
        cpus[host] += count
    return cpus


def short_name(host: str) -> str:
    """qstat and the node file need not agree on a host's domain."""
    return host.partition(".")[0]


def _chunks(found: dict[str, str]) -> list[tuple[str, int]]:
    """Each chunk's host and CPUs, from `a/0*4+b/0`."""
    entries = re.findall(r"([^+/]+)/\d+(?:\*(\d+))?", found.get("exec_host", ""))
    return [(short_name(host), int(cpus or 1)) for host, cpus in entries]


def _ends_at(found: dict[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        hours, minutes, seconds = map(int, found["Resource_List.walltime"].split(":"))
        return time.mktime(time.strptime(found["stime"])) + 3600 * hours + 60 * minutes + seconds
    return None
