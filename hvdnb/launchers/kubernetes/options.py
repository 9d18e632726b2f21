"""The options for Kubernetes."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from hvdnb.config.options import Options, flag, option
from hvdnb.config.values import parse_count
from hvdnb.errors import UsageError
from hvdnb.launchers.kubernetes.option_values import (
    parse_namespace,
    parse_node_selector,
    parse_pod_cpus,
    parse_pod_image,
    parse_pod_memory,
    parse_pod_template,
    parse_volumes,
)

# With what to use instead.
_NOT_FOR_PODS = {
    "cpus": "Kubernetes chooses the cores; ask for a number of them with --pod-cpus",
    "per_socket": "Set the workers in each pod with --per-node",
    "container": "Name the pods' image with --image",
    "mount": "Use --volume CLAIM:PATH",
    "container_args": "Use --pod-template FILE",
}


@dataclass(frozen=True)
class KubernetesOptions(Options):
    """What the workers' pods are made of."""

    image: str | None = option(
        None, parse_pod_image, "IMAGE", "Kubernetes: the pods' image", is_common=True
    )
    namespace: str | None = option(
        None, parse_namespace, "NAME", "Kubernetes: namespace", is_common=True
    )
    pod_template: Mapping[str, Any] | None = option(
        None, parse_pod_template, "FILE", "Kubernetes: a pod in YAML, to start from", is_path=True
    )
    pod_cpus: float | None = option(
        None, parse_pod_cpus, "N", "Kubernetes: CPUs of each pod", is_common=True
    )
    pod_memory: str | None = option(
        None, parse_pod_memory, "8Gi", "Kubernetes: memory of each pod", is_common=True
    )
    pod_gpus: int | None = option(
        None, parse_count, "N", "Kubernetes: NVIDIA GPUs of each pod", is_common=True
    )
    node_selector: tuple[str, ...] = option(
        (), parse_node_selector, "K=V", "Kubernetes: label that the nodes must have", adds_up=True
    )
    volume: tuple[str, ...] = option(
        (), parse_volumes, "CLAIM:PATH", "Kubernetes: volume claim to mount", adds_up=True
    )

    @property
    def uses_kubernetes(self) -> bool:
        """Then the workers have an image's software, and share their nodes with unseen pods."""
        return bool(self.given(*(each.name for each in fields(KubernetesOptions))))


def check(spec: KubernetesOptions) -> None:
    for name, remedy in _NOT_FOR_PODS.items():
        if spec.given(name):
            raise UsageError(f"{flag(name)} is not for Kubernetes. {remedy}.")
    containers = spec.pod_template["spec"].get("containers", []) if spec.pod_template else []
    if not (spec.image or any(container.get("image") for container in containers)):
        raise UsageError("Kubernetes needs an image that has hvdnb. Add --image IMAGE.")
