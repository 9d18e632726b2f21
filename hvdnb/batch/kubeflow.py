"""An MPIJob or a TFJob for Kubeflow's operators."""

import ast
import math
import shlex
from collections.abc import Iterator, Sequence

from hvdnb.batch import pods
from hvdnb.batch.resources import Resources
from hvdnb.batch.steps import ScriptStep, refuse
from hvdnb.errors import UsageError
from hvdnb.launchers.kubernetes.manifests import (
    Manifest,
    workers_per_pod,
)

_KEYS = "/etc/hvdnb-ssh"
_SSH_PORT = 2222
_HOSTFILE = "/etc/mpi/hostfile"
# A ready pod's name can take a while to reach the cluster's DNS.
_AWAIT_NAMES = (
    f"tries=0; for host in $(cut -d' ' -f1 {_HOSTFILE}); do "
    'until getent hosts "$host" >/dev/null || [ $((tries += 1)) -gt 120 ]; do sleep 1; done; '
    'done; exec "$@"'
)
# A quota refuses a pod that names none.
_LAUNCHER_RESOURCES = {
    "requests": {"cpu": "100m", "memory": "256Mi"},
    "limits": {"cpu": "1", "memory": "1Gi"},
}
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
    worker = pods.script_pod(resources, name, ["sh", "-c", shell], "worker")
    container = worker["spec"]["containers"][0]
    _let_sshd_run(worker["spec"], container)
    container.setdefault("readinessProbe", {"tcpSocket": {"port": _SSH_PORT}, "periodSeconds": 2})
    if "envFrom" in container:
        raise UsageError(
            "An MPIJob starts its ranks through sshd, which drops the variables of the pod "
            "template's envFrom. List each variable under env, with valueFrom."
        )

    client = ["-p", str(_SSH_PORT), "-i", f"{_KEYS}/id_rsa", *_ssh_options(
        StrictHostKeyChecking="no", UserKnownHostsFile="/dev/null", ConnectionAttempts="10"
    )]  # fmt: skip
    variables = ["PATH", "LD_LIBRARY_PATH", *(entry["name"] for entry in container.get("env", []))]
    # The operator's own settings have the names of Open MPI 4, which version 5 does not read.
    command = ["sh", "-c", _AWAIT_NAMES, "hvdnb"]
    command += [spec.mpiexec or "mpiexec", "-n", str(size), "--hostfile", _HOSTFILE]
    command += ["--map-by", "slot", "--bind-to", "none"]
    command += [word for variable in dict.fromkeys(variables) for word in ("-x", variable)]
    command += ["--prtemca", "plm_ssh_args", " ".join(client)]
    command += ["--prtemca", "prte_keep_fqdn_hostnames", "1"]
    launcher = pods.script_pod(
        resources, name, [*command, *spec.mpi_args, *_python(resources)], "launcher"
    )
    launcher["spec"]["containers"][0]["resources"] = _LAUNCHER_RESOURCES
    job = {
        "slotsPerWorker": slots,
        "sshAuthMountPath": _KEYS,
        "launcherCreationPolicy": "WaitForWorkersReady",
        "runPolicy": {"cleanPodPolicy": "Running", "backoffLimit": max_restarts},
        "mpiReplicaSpecs": {
            "Launcher": _replicas(1, launcher),
            # The operator does not replace a worker that has failed, as out of memory.
            "Worker": _replicas(
                math.ceil(size / slots), worker, "OnFailure" if max_restarts else "Never"
            ),
        },
    }
    mpijob = {"apiVersion": "kubeflow.org/v2beta1", "kind": "MPIJob", "spec": job}
    return pods.documents(script, resources, name, [mpijob])


def write_tfjob(script: str, resources: Resources, name: str, max_restarts: int) -> str:
    size = _size(resources)
    if resources.spec.strategy != "tf":
        raise UsageError(
            "A TFJob is for notebooks that start with --strategy tf. For Horovod, use --to mpijob."
        )
    if workers_per_pod(resources.spec) > 1:
        raise UsageError("A TFJob has one worker in each pod. Give each pod at most one GPU.")
    if max_restarts:
        raise UsageError("A TFJob restarts single pods, and tf.distribute cannot survive that. "
                         "Leave --max-restarts out.")  # fmt: skip
    pod = pods.script_pod(resources, name, _python(resources), "tensorflow")
    container = pod["spec"]["containers"][0]
    container.setdefault("ports", []).append({"name": "tfjob-port", "containerPort": _TF_PORT})
    if size == 1:  # The operator then sets none.
        container.setdefault("env", []).append({"name": "TF_CONFIG", "value": "{}"})
    job = {
        "successPolicy": "AllWorkers",
        # By default the other pods would go on waiting for one that has failed.
        "runPolicy": {"cleanPodPolicy": "Running"},
        "tfReplicaSpecs": {"Worker": _replicas(size, pod)},
    }
    tfjob = {"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "spec": job}
    return pods.documents(script, resources, name, [tfjob])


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
    return [resources.spec.python or "python3", pods.SCRIPT]


def _ssh_options(**options: str) -> list[str]:
    return [word for key, value in options.items() for word in ("-o", f"{key}={value}")]


def _let_sshd_run(pod: Manifest, container: Manifest) -> None:
    security = container["securityContext"]
    if security.get("runAsUser", pod["securityContext"].get("runAsUser")) == 0:
        raise UsageError(
            "As root, an MPIJob's sshd would refuse the operator's key. Take runAsUser: 0 out of "
            "--pod-template, or use --to job."
        )
    # The operator's own images mark sshd as needing it, and Linux then refuses to run it without.
    if "capabilities" in security:
        added = security["capabilities"].setdefault("add", [])
        if "NET_BIND_SERVICE" not in added:
            added.append("NET_BIND_SERVICE")


def _replicas(count: int, template: Manifest, restart_policy: str = "Never") -> Manifest:
    return {"replicas": count, "restartPolicy": restart_policy, "template": template}
