"""What the state of a pod or a Job means, and what to do about it. Pure."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from hvdnb.launchers.kubernetes.manifests import INDEX_ANNOTATION, Manifest

NEEDS_HVDNB = "The image needs hvdnb; --python names the interpreter that has it."
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_CREATE_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
# Events. Other warnings, as about DNS, hold nothing up.
_SETBACKS = (
    "FailedMount",
    "FailedAttachVolume",
    "FailedCreatePodSandBox",
    "NetworkNotReady",
    "BackOff",
)
_ADVANCES = ("SuccessfulAttachVolume", "Pulling", "Pulled", "Started")
_KILLED = 128 + 9
_ASK_FOR_LESS = "Ask for less with -n, --pod-cpus, --pod-memory or --pod-gpus"


class Standing(NamedTuple):
    """Whether a pod is on its way, and if not, why."""

    # A `blocked` pod may yet start, if the cluster changes.
    outlook: Literal["running", "coming", "blocked", "failed", "ended"]
    # A word or two.
    state: str
    # These go on from the pod's name.
    cause: str = ""
    remedy: str = ""
    # Whether the agent ended in good order, and so has given its own account.
    agent_survived: bool = False


DELETED = Standing("failed", "Deleted", "was deleted.")


def index_of(pod: Manifest) -> int:
    return int(pod["metadata"]["annotations"][INDEX_ANNOTATION])


def pod_standing(pod: Manifest, events: Sequence[Manifest] = ()) -> Standing:
    status = pod["status"]
    conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
    if (disruption := conditions.get("DisruptionTarget", {})).get("status") == "True":
        return Standing("failed", "Evicted", f"was evicted: {disruption.get('message', '')}")
    if "deletionTimestamp" in pod["metadata"]:
        return DELETED
    if status["phase"] == "Failed" and "reason" in status:  # The node's own doing.
        cause = f"was ended by its node ({status['reason']}): {status.get('message', '')}"
        return Standing("failed", status["reason"], cause)
    # The phase lags behind the container.
    has_ended = any("terminated" in own["state"] for own in status.get("containerStatuses", []))
    if has_ended or status["phase"] in ("Failed", "Succeeded"):
        return _ending(pod)
    if status["phase"] == "Running":
        return Standing("running", "Running")
    if (scheduling := conditions.get("PodScheduled", {})).get("reason") == "Unschedulable":
        cause = scheduling.get("message", "").partition(" preemption:")[0]
        remedy = f"{_ASK_FOR_LESS}, or check --node-selector and --volume."
        return Standing("blocked", "Unschedulable", f"fits no node: {cause}", remedy)
    return _obstacle(pod) or _progress(pod, events)


def job_standing(job: Manifest | None, events: Sequence[Manifest]) -> Standing:
    """Of a pod that the Job does not have."""
    if job is None or any(job["status"].get(count) for count in ("failed", "succeeded")):
        return DELETED
    if job["spec"].get("suspend"):
        return Standing("coming", "Queued")
    refusals = [event for event in events if event.get("reason") == "FailedCreate"]
    if not refusals:
        return Standing("coming", "Pending")
    words = _latest(refusals)["message"].removeprefix("Error creating: ")
    if "exceeded quota" in words or "status unknown for quota" in words:
        remedy = f"{_ASK_FOR_LESS}, or stop other workers."
        return Standing("blocked", "Over quota", f"cannot be made: {words}", remedy)
    remedy = "Change the pod to suit, with --pod-cpus, --pod-memory or --pod-template."
    # A webhook that is down may come back.
    is_final = "forbidden" in words or "is invalid" in words or "denied" in words
    return Standing("failed" if is_final else "blocked", "Refused", f"is refused: {words}", remedy)


def last_to_end(pod: Manifest) -> Manifest:
    """The status of the workers' container, or of the init container that failed before it."""
    ended = [entry for entry in _containers(pod) if "terminated" in entry["state"]]
    return ended[-1] if ended else {"name": "worker", "state": {"terminated": {}}}


def _containers(pod: Manifest) -> list[Manifest]:
    status = pod["status"]
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def _ending(pod: Manifest) -> Standing:
    end = last_to_end(pod)["state"]["terminated"]
    remedy = "Raise --pod-memory, or use less data or smaller batches."
    if end.get("reason") == "OOMKilled":
        limit = pod["spec"]["containers"][0].get("resources", {}).get("limits", {}).get("memory")
        at_limit = f" at its limit of {limit}" if limit else ""
        cause = f"ran out of memory{at_limit} (OOMKilled)."
        return Standing("failed", "OOMKilled", cause, remedy, end.get("exitCode") == 0)
    if end.get("exitCode") == _KILLED:  # The runtime can miss the kernel's notice.
        return Standing(
            "failed", "Killed", "was killed, and most likely ran out of memory.", remedy
        )
    if end.get("reason") in ("StartError", "ContainerCannotRun"):
        return Standing("failed", "StartError", f"cannot start: {end.get('message')}", NEEDS_HVDNB)
    return Standing("ended", "Ended", f"ended with status {end.get('exitCode', 'unknown')}.")


def _obstacle(pod: Manifest) -> Standing | None:
    for container in _containers(pod):
        waiting = container["state"].get("waiting", {})
        reason, words = waiting.get("reason"), waiting.get("message", "")
        if reason in _PULL_FAILURES:
            cause = f"cannot pull {container['image']} ({reason}): {words}"
            remedy = "Check --image. A private registry needs imagePullSecrets in --pod-template."
            return Standing("blocked" if "QPS" in words else "failed", reason, cause, remedy)
        if reason in _CREATE_FAILURES:
            if "runAsNonRoot" in words:
                remedy = (
                    "Give the image a numeric USER other than 0, or set "
                    "securityContext.runAsUser in --pod-template."
                )
                return Standing("failed", reason, f"cannot start: {words}", remedy)
            # The workers' own Secret is made a moment after their Job.
            return Standing("blocked", reason, f"cannot start: {words}", "Check --pod-template.")
    return None


def _progress(pod: Manifest, events: Sequence[Manifest]) -> Standing:
    event = _latest([e for e in events if e.get("reason") in (*_SETBACKS, *_ADVANCES)])
    if event.get("reason") in _SETBACKS:
        remedy = "Check --volume and --pod-template."
        return Standing("blocked", event["reason"], f"cannot start: {event['message']}", remedy)
    if event.get("reason") == "Pulling":
        return Standing("coming", "Pulling the image")
    return Standing("coming", "ContainerCreating" if pod["spec"].get("nodeName") else "Pending")


def _latest(events: Sequence[Manifest]) -> Manifest:
    """Times are in whole seconds. Within one, the listed order is that of creation."""
    return max(reversed(events), key=lambda event: event.get("lastTimestamp") or "", default={})
