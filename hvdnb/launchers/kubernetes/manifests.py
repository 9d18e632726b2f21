"""The objects that Kubernetes is asked for. Pure: the result depends on the arguments alone."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from hvdnb.agent.ticket import NAME_VARIABLE, TICKET_VARIABLE
from hvdnb.config.spec import ClusterSpec
from hvdnb.config.values import parse_count
from hvdnb.errors import UsageError
from hvdnb.launchers.kubernetes.option_values import parse_pod_cpus
from hvdnb.system.processes import python_command

Manifest = dict[str, Any]

CLUSTER_LABEL = "hvdnb/cluster"
INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"
# A pod that has not started cannot notice a killed coordinator. So the Job has a deadline this far
# ahead, which the coordinator moves on while it waits, and lifts once all pods have called.
LEASE_SECONDS = 300
# For this long an ended Job stays, so that the coordinator can read why it ended.
_AFTERLIFE_SECONDS = 30
_NVIDIA_GPU = "nvidia.com/gpu"
_GPU_RESOURCES = (_NVIDIA_GPU, "amd.com/gpu")
_SHARED_MEMORY = "/dev/shm"
# Autoscalers move running pods to free a node, which would cost the workers' variables.
_KEEP_THE_NODE = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}


def worker_pod(
    spec: ClusterSpec,
    command: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    container_name: str = "worker",
) -> Manifest:
    """A pod template with one container: the options, over --pod-template, over the defaults.

    The defaults pass the `restricted` Pod Security level. They name no user, since OpenShift
    assigns one. Values given with --env may be secrets, and are left out.
    """
    template: Manifest = deepcopy(dict(spec.pod_template or {"metadata": {}, "spec": {}}))
    pod = template["spec"]
    container = (pod.get("containers") or [{}])[0]
    pod["containers"] = [container]
    container["name"] = container_name
    if spec.image:
        container["image"] = spec.image
    if command:
        container["command"] = [_literal(word) for word in command]
    for name, value in (environment or {}).items():
        _set_variable(container, name, value=_literal(value))
    if spec.node_selector:
        pod.setdefault("nodeSelector", {}).update(pair.split("=") for pair in spec.node_selector)
    _request_resources(container, spec)
    _mount_volumes(pod, container, spec)
    _restrict(pod, container)
    # A mesh's sidecar would come between the ranks, and outlive them.
    template["metadata"].setdefault("labels", {}).setdefault("sidecar.istio.io/inject", "false")
    for name, value in _KEEP_THE_NODE.items():
        template["metadata"].setdefault("annotations", {}).setdefault(name, value)
    return template


def agents_job(spec: ClusterSpec, name: str) -> Manifest:
    """Unlike bare pods, a Job can remove itself when nobody is left to delete it."""
    template = worker_pod(
        spec, python_command("hvdnb.agent", name, python=spec.python or "python3")
    )
    labels = {"app.kubernetes.io/managed-by": "hvdnb", CLUSTER_LABEL: name}
    # Queues such as Kueue read their label from the Job.
    job_labels = template["metadata"]["labels"] | labels
    template["metadata"]["labels"] |= labels
    pod, container = template["spec"], template["spec"]["containers"][0]
    pod["restartPolicy"] = "Never"
    pod.setdefault("terminationGracePeriodSeconds", 10)
    index = {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX_ANNOTATION}']"}}
    ticket = {"secretKeyRef": {"name": name, "key": "ticket"}}
    _set_variable(container, "JOB_COMPLETION_INDEX", valueFrom=index)
    _set_variable(container, NAME_VARIABLE, value=f"{name}-$(JOB_COMPLETION_INDEX)")
    _set_variable(container, TICKET_VARIABLE, valueFrom=ticket)
    hide_other_gpus(container, spec)
    pods = len(pod_sizes(spec))
    namespace = {"namespace": spec.namespace} if spec.namespace else {}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, **namespace, "labels": job_labels},
        "spec": {
            "completionMode": "Indexed",
            "completions": pods,
            "parallelism": pods,
            # A lost pod is not replaced. Nor are the others deleted, which would hide the cause.
            "backoffLimitPerIndex": 0,
            "activeDeadlineSeconds": LEASE_SECONDS,
            "ttlSecondsAfterFinished": _AFTERLIFE_SECONDS,
            "template": template,
        },
    }


def hide_other_gpus(container: Manifest, spec: ClusterSpec) -> None:
    if not asks_for_devices(spec):  # CUDA images ask for all of a node's GPUs, also others'.
        container["env"].insert(0, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})


def ticket_secret(job_metadata: Manifest, ticket: str) -> Manifest:
    """It belongs to the Job, and goes with it."""
    name = job_metadata["name"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job_metadata["uid"]}
    namespace = {key: value for key, value in job_metadata.items() if key == "namespace"}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {
            "name": name,
            **namespace,
            "labels": {CLUSTER_LABEL: name},
            "ownerReferences": [owner],
        },
        "immutable": True,
        "stringData": {"ticket": ticket},
    }


def pod_sizes(spec: ClusterSpec) -> list[int]:
    """The number of workers in each pod. Without -n there is one pod."""
    size = workers_per_pod(spec)
    full, rest = divmod(spec.workers or size, size)
    return [size] * full + ([rest] if rest else [])


def workers_per_pod(spec: ClusterSpec) -> int:
    """By default one for each of a pod's GPUs, or else one."""
    gpus = len(spec.gpus or ()) or gpus_per_pod(spec)
    wanted = spec.per_node or gpus * spec.workers_per_gpu or 1
    return min(wanted, spec.workers or wanted)


def gpus_per_pod(spec: ClusterSpec) -> int:
    amounts = (_template_amount(spec, resource) for resource in _GPU_RESOURCES)
    return spec.pod_gpus or sum(parse_count(n) for n in amounts if n not in (None, 0, "0"))


def cpus_per_pod(spec: ClusterSpec) -> float:
    """How many CPUs a pod's workers may keep busy."""
    if spec.pod_cpus:
        return spec.pod_cpus
    if (amount := _template_amount(spec, "cpu")) is not None:
        try:
            return parse_pod_cpus(amount)
        except UsageError as error:
            raise UsageError(f"--pod-template: {error}") from None
    return workers_per_pod(spec) * (spec.threads or 1)


def asks_for_devices(spec: ClusterSpec) -> bool:
    resources = _template_resources(spec)
    is_extended = ("/" in resource for resource in resources.get("limits", {}))
    return bool(spec.pod_gpus or resources.get("claims") or any(is_extended))


def _template_resources(spec: ClusterSpec) -> Manifest:
    containers = spec.pod_template["spec"].get("containers") if spec.pod_template else None
    return containers[0].get("resources", {}) if containers else {}


def _template_amount(spec: ClusterSpec, resource: str) -> object:
    resources = _template_resources(spec)
    return (resources.get("requests", {}) | resources.get("limits", {})).get(resource)


def _literal(text: str) -> str:
    """Kubernetes would fill in $(NAME)."""
    return text.replace("$", "$$")


def _set_variable(container: Manifest, name: str, **source: Any) -> None:
    others = [variable for variable in container.get("env", []) if variable.get("name") != name]
    container["env"] = [*others, {"name": name, **source}]


def _request_resources(container: Manifest, spec: ClusterSpec) -> None:
    resources = container.setdefault("resources", {})
    cpus = f"{cpus_per_pod(spec):g}"
    given = {"cpu": spec.pod_cpus and cpus, "memory": spec.pod_memory, _NVIDIA_GPU: spec.pod_gpus}
    for resource, amount in given.items():
        if amount:
            for bound in ("requests", "limits"):
                resources.setdefault(bound, {})[resource] = str(amount)
    if _template_amount(spec, "cpu") is None:
        resources.setdefault("requests", {})["cpu"] = cpus


def _mount_volumes(pod: Manifest, container: Manifest, spec: ClusterSpec) -> None:
    volumes = pod.setdefault("volumes", [])
    mounts = {mount.get("mountPath"): mount for mount in container.get("volumeMounts", [])}
    # A pod that lists one claim twice never starts.
    names = {
        claim.get("claimName"): volume.get("name")
        for volume in volumes
        if isinstance(claim := volume.get("persistentVolumeClaim"), dict)
    }
    for entry in spec.volume:
        claim, path, *read_only = entry.split(":")
        if claim not in names:
            names[claim] = f"hvdnb-volume-{len(volumes)}"
            volumes.append({"name": names[claim], "persistentVolumeClaim": {"claimName": claim}})
        mounts[path] = {"name": names[claim], "mountPath": path, "readOnly": bool(read_only)}
    if _SHARED_MEMORY not in mounts:  # The default of 64 MiB is too little for MPI and NCCL.
        volumes.append({"name": "hvdnb-shm", "emptyDir": {"medium": "Memory"}})
        mounts[_SHARED_MEMORY] = {"name": "hvdnb-shm", "mountPath": _SHARED_MEMORY}
    container["volumeMounts"] = list(mounts.values())


def _restrict(pod: Manifest, container: Manifest) -> None:
    outer, inner = (part.setdefault("securityContext", {}) for part in (pod, container))
    if inner.get("runAsUser", outer.get("runAsUser")) != 0:
        outer.setdefault("runAsNonRoot", True)
    outer.setdefault("seccompProfile", {"type": "RuntimeDefault"})
    if not inner.get("privileged"):
        inner.setdefault("allowPrivilegeEscalation", False)
        inner.setdefault("capabilities", {"drop": ["ALL"]})
    pod.setdefault("automountServiceAccountToken", False)
    # A Service named horovod or nccl would otherwise set variables that start like theirs.
    pod.setdefault("enableServiceLinks", False)
