"""What all exports for Kubernetes share: pods that have the script, from a ConfigMap."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import yaml

from hvdnb.batch.resources import RANK_OPTIONS, Resources
from hvdnb.errors import UsageError
from hvdnb.launchers.kubernetes.manifests import (
    Manifest,
    cpus_per_pod,
    worker_pod,
    workers_per_pod,
)

START_OPTIONS = ("workers", *RANK_OPTIONS)
_FOLDER, _FILE = "/etc/hvdnb-job", "job.py"
SCRIPT = f"{_FOLDER}/{_FILE}"
_LARGEST_SCRIPT = 1000 * 1024  # A ConfigMap holds 1 MiB.


def with_threads(resources: Resources) -> Resources:
    """A pod sees all of its node's cores. Pinned, neighbouring pods would take the same ones."""
    spec = resources.spec
    threads = spec.threads or max(1, int(cpus_per_pod(spec) // workers_per_pod(spec)))
    return replace(resources, spec=replace(spec, threads=threads, no_bind=True))


def script_pod(
    resources: Resources, name: str, command: list[str], container_name: str
) -> Manifest:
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


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def documents(script: str, resources: Resources, name: str, objects: Sequence[Manifest]) -> str:
    """The ConfigMap, and then the objects, each under the job's name."""
    if len(script.encode()) > _LARGEST_SCRIPT:
        raise UsageError("The code is over the 1 MiB of a ConfigMap. Move its data to a volume.")
    place = {"namespace": resources.spec.namespace} if resources.spec.namespace else {}

    def named(own_name: str, fields: Manifest) -> Manifest:
        head = {"apiVersion": fields["apiVersion"], "kind": fields["kind"]}
        return head | {"metadata": {"name": own_name, **place}} | fields

    files = named(_map(name), {"apiVersion": "v1", "kind": "ConfigMap", "data": {_FILE: script}})
    everything = [files, *(named(name, fields) for fields in objects)]
    return yaml.dump_all(everything, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
