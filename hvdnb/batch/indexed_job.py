"""An Indexed Job that runs the exported script, and needs no operator."""

import zmq

from hvdnb.batch import pods
from hvdnb.batch.resources import Resources
from hvdnb.config.batch_mode import SAVE_SECONDS
from hvdnb.launchers.kubernetes.exported_job import KEY_VARIABLE, PODS_VARIABLE, JobPods
from hvdnb.launchers.kubernetes.manifests import Manifest, hide_other_gpus, pod_sizes
from hvdnb.protocol import codec
from hvdnb.system.processes import python_command

START_OPTIONS = (
    *pods.START_OPTIONS,
    "per_node",
    "interface",
    "ports",
    "connect_timeout",
    "mpi_args",
)
_PORT = 29400
# The statuses of `hvdnb run` for a script that has failed, or has used up its restarts.
_FINAL_STATUSES = [1, 2]


def write_job(script: str, resources: Resources, name: str, max_restarts: int) -> str:
    spec = resources.spec
    sizes = pod_sizes(spec)
    arguments = (pods.SCRIPT, str(max_restarts))
    command = python_command("hvdnb.batch.in_pod", *arguments, python=spec.python or "python3")
    template = pods.script_pod(resources, name, command, "worker")
    pod, container = template["spec"], template["spec"]["containers"][0]
    pod |= {"restartPolicy": "Never", "subdomain": name}
    pod.setdefault("terminationGracePeriodSeconds", int(SAVE_SECONDS) + 30)
    description = JobPods(name, sizes, spec.ports[0] if spec.ports else _PORT)
    key = {"secretKeyRef": {"name": name, "key": "key"}}
    container.setdefault("env", []).append(
        {"name": PODS_VARIABLE, "value": codec.encode(description)}
    )
    container["env"].append({"name": KEY_VARIABLE, "valueFrom": key})
    hide_other_gpus(container, spec)
    is_final = {"containerName": "worker", "operator": "In", "values": _FINAL_STATUSES}
    job = {
        "completionMode": "Indexed",
        "completions": len(sizes),
        "parallelism": len(sizes),
        "backoffLimit": max_restarts,
        "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": is_final}]},
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
        "template": template,
    }
    objects = [_secret(), _service(name), {"apiVersion": "batch/v1", "kind": "Job", "spec": job}]
    return pods.documents(script, resources, name, objects)


def _secret() -> Manifest:
    key = zmq.curve_keypair()[1].decode()
    return {"apiVersion": "v1", "kind": "Secret", "stringData": {"key": key}}


def _service(name: str) -> Manifest:
    """It gives pod 0 a name that the others can look up."""
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"batch.kubernetes.io/job-name": name},
    }
    return {"apiVersion": "v1", "kind": "Service", "spec": service}
