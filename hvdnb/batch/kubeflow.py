"""An MPIJob or a TFJob for Kubeflow's operators, with the exported script in a ConfigMap."""

import ast
import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import yaml

from hvdnb.batch.resources import RANK_OPTIONS, Resources
from hvdnb.batch.steps import ScriptStep, refuse
from hvdnb.errors import UsageError
from hvdnb.launchers.kubernetes.manifests import (
    Manifest,
    cpus_per_pod,
    worker_pod,
    workers_per_pod,
)

START_OPTIONS = ("workers", *RANK_OPTIONS)
_FOLDER, _FILE = "/etc/hvdnb-job", "job.py"
_LARGEST_SCRIPT = 1000 * 1024  # A ConfigMap holds 1 MiB.
_KEYS = "/etc/hvdnb-ssh"
_SSH_PORT = 2222
_TF_PORT = 2222
# All of `hvd` that has a meaning without MPI.
_HVD_WITHOUT_MPI = ("init", "rank", "size", "local_rank", "local_size")


def write_mpijob(script: str, resources: Resources, name: str, max_restarts: int) -> str:
    spec = resources.spec
    size, slots = _size(resources), workers_per_pod(spec)
    # Without root, sshd needs a high port and the job's key as its own. It resets PATH.
    server = ["/usr/sbin/sshd", "-De", "-f", "/dev/null", "-p", str(_SSH_PORT)]
    server += ["-h", f"{_KEYS}/id_rsa", *_ssh_options(
        AuthorizedKeysFile=f"{_KEYS}/authorized_keys",
        PasswordAuthentication="no",
        StrictModes="no",
        PidFile="none",
    )]  # fmt: skip
    shell = f'exec {shlex.join(server)} -o "SetEnv=PATH=$PATH"'
    worker = _pod(resources, name, ["sh", "-c", shell], "worker")
    container = worker["spec"]["containers"][0]
    container.setdefault("readinessProbe", {"tcpSocket": {"port": _SSH_PORT}, "periodSeconds": 2})
    if "envFrom" in container:
        raise UsageError(
            "sshd would hide the pod template's envFrom from the ranks. List each variable "
            "under env, with valueFrom."
        )

    client = ["-p", str(_SSH_PORT), "-i", f"{_KEYS}/id_rsa", *_ssh_options(
        StrictHostKeyChecking="no", UserKnownHostsFile="/dev/null", ConnectionAttempts="10"
    )]  # fmt: skip
    variables = ["PATH", "LD_LIBRARY_PATH", *(entry["name"] for entry in container.get("env", []))]
    # The operator's own settings have the names of Open MPI 4, which version 5 does not read.
    command = [spec.mpiexec or "mpiexec", "-n", str(size), "--hostfile", "/etc/mpi/hostfile"]
    command += ["--map-by", "slot", "--bind-to", "none"]
    command += [word for variable in dict.fromkeys(variables) for word in ("-x", variable)]
    command += ["--prtemca", "plm_ssh_args", " ".join(client)]
    command += ["--prtemca", "prte_keep_fqdn_hostnames", "1"]
    launcher = _pod(resources, name, [*command, *spec.mpi_args, *_python(resources)], "launcher")
    launcher["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "100m"}}
    job = {
        "slotsPerWorker": slots,
        "sshAuthMountPath": _KEYS,
        "launcherCreationPolicy": "WaitForWorkersReady",
        "runPolicy": {"cleanPodPolicy": "Running", "backoffLimit": max_restarts},
        "mpiReplicaSpecs": {
            "Launcher": _replicas(1, launcher),
            "Worker": _replicas(math.ceil(size / slots), worker),
        },
    }
    return _documents(script, resources, name, "kubeflow.org/v2beta1", "MPIJob", job)


def write_tfjob(script: str, resources: Resources, name: str, max_restarts: int) -> str:
    size = _size(resources)
    if resources.spec.strategy != "tf":
        raise UsageError(
            "A TFJob is for notebooks that start with --strategy tf. For Horovod, use --to mpijob."
        )
    if workers_per_pod(resources.spec) > 1:
        raise UsageError("A TFJob has one worker in each pod. Give each pod at most one GPU.")
    if max_restarts:
        raise UsageError("A TFJob restarts single pods, which a strategy does not survive. "
                         "Leave --max-restarts out.")  # fmt: skip
    pod = _pod(resources, name, _python(resources), "tensorflow")
    container = pod["spec"]["containers"][0]
    container.setdefault("ports", []).append({"name": "tfjob-port", "containerPort": _TF_PORT})
    if size == 1:  # The operator then sets none.
        container.setdefault("env", []).append({"name": "TF_CONFIG", "value": "{}"})
    job = {"successPolicy": "AllWorkers", "tfReplicaSpecs": {"Worker": _replicas(size, pod)}}
    return _documents(script, resources, name, "kubeflow.org/v1", "TFJob", job)


def with_threads(resources: Resources) -> Resources:
    """A pod sees all of its node's cores. Pinned, neighbouring pods would take the same ones."""
    spec = resources.spec
    threads = spec.threads or max(1, int(cpus_per_pod(spec) // workers_per_pod(spec)))
    return replace(resources, spec=replace(spec, threads=threads, no_bind=True))


def refuse_horovod(steps: Sequence[ScriptStep]) -> None:
    refuse(
        [
            (step.cell, f"{use} needs MPI, which a TFJob lacks. Use `strategy`, or --to mpijob.")
            for step in steps
            if step.command == "workers"
            for use in _uses_of_mpi(step.code)
        ]
    )


def _uses_of_mpi(code: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Attribute(ast.Name("hvd"), name) if name not in _HVD_WITHOUT_MPI:
                yield f"hvd.{name}"
            case ast.Attribute(ast.Name("hvdnb"), name) if not name.endswith("Error"):
                yield f"hvdnb.{name}"
            case ast.Import() | ast.ImportFrom():
                modules = [getattr(node, "module", None) or alias.name for alias in node.names]
                yield from (m for m in modules if m.partition(".")[0] in ("horovod", "mpi4py"))


def _size(resources: Resources) -> int:
    spec = resources.spec
    return spec.workers or workers_per_pod(spec)


def _python(resources: Resources) -> list[str]:
    return [resources.spec.python or "python3", f"{_FOLDER}/{_FILE}"]


def _ssh_options(**options: str) -> list[str]:
    return [word for key, value in options.items() for word in ("-o", f"{key}={value}")]


def _pod(resources: Resources, name: str, command: list[str], container_name: str) -> Manifest:
    template = worker_pod(resources.spec, command, resources.spec.environment, container_name)
    container = template["spec"]["containers"][0]
    defined = {entry.get("name") for entry in container.get("env", [])}
    for variable in resources.inherited:
        if variable not in defined and "envFrom" not in container:
            raise UsageError(
                f"--env {variable} has no value that a manifest could hold. Define it in "
                f"--pod-template, from a Secret, or give it as --env {variable}=VALUE."
            )
    template["spec"]["volumes"].append({"name": "hvdnb-job", "configMap": {"name": _map(name)}})
    container["volumeMounts"].append({"name": "hvdnb-job", "mountPath": _FOLDER, "readOnly": True})
    return template


def _map(name: str) -> str:
    return f"{name}-script"


def _replicas(count: int, template: Manifest) -> Manifest:
    return {"replicas": count, "restartPolicy": "Never", "template": template}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _documents(
    script: str, resources: Resources, name: str, version: str, kind: str, job: Manifest
) -> str:
    if len(script.encode()) > _LARGEST_SCRIPT:
        raise UsageError("The code is over the 1 MiB of a ConfigMap. Move its data to a volume.")
    place = {"namespace": resources.spec.namespace} if resources.spec.namespace else {}
    documents = [
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": _map(name), **place},
            "data": {_FILE: script},
        },
        {"apiVersion": version, "kind": kind, "metadata": {"name": name, **place}, "spec": job},
    ]
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
