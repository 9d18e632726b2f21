"""Checks and normalises the values of the Kubernetes options."""

import json
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvdnb.config.option_values import parse_path, parse_text
from hvdnb.config.values import parse_size, read_text
from hvdnb.errors import UsageError

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_SMALLEST_MEMORY = 1024**2
# The parts of a template that options are merged into. A list holds the shape of its items.
_METADATA: dict[str, Any] = {"labels": {}, "annotations": {}}
_CONTAINER = {
    "env": [{}],
    "resources": {"limits": {}, "requests": {}},
    "securityContext": {},
    "volumeMounts": [{}],
}
_SPEC = {"containers": [_CONTAINER], "nodeSelector": {}, "securityContext": {}, "volumes": [{}]}


def parse_pod_image(value: object) -> str:
    if not re.fullmatch(r"\w[\w.:@/+-]*", parse_text(value), re.ASCII) or "://" in str(value):
        raise UsageError(f"{value!r} is not an image's name. Write it like REGISTRY/NAME:TAG.")
    return str(value)


def parse_namespace(value: object) -> str:
    if not re.fullmatch(_LABEL, str(value)):
        raise UsageError(f"{value!r} is not a namespace. Use small letters, digits and '-'.")
    return str(value)


def parse_pod_cpus(value: object) -> float:
    match = re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]*)?|\.[0-9]+)(m?)", str(value).strip())
    cpus = round(float(match[1]) / (1000 if match[2] else 1), 3) if match else 0
    if not cpus:
        raise UsageError(f"{value!r} is not a number of CPUs. Write it like 4, 0.5 or 500m.")
    return cpus


def parse_pod_memory(value: object) -> str:
    """In Kubernetes' notation. As in hvdnb's other sizes, G, GB, Gi and GiB are all 1024**3."""
    try:
        size = parse_size(re.sub(r"(?i)(?<=[kmgt])i$", "iB", str(value).strip()))
    except UsageError:
        size = 0
    if size < _SMALLEST_MEMORY:
        raise UsageError(f"{value!r} is not an amount of memory. Write it like 8Gi or 512Mi.")
    mebibytes = -(-size // 1024**2)
    return f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"


def parse_node_selector(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [f"{key}={text}" for key, text in value.items()]
    labels = {}
    for entry in [value] if isinstance(value, str) else value:
        for pair in str(entry).split(","):
            if not re.fullmatch(rf"([a-z0-9.-]+/)?{_WORD}=({_WORD})?", pair, re.ASCII):
                raise UsageError(f"{pair!r} is not a node's label. Write KEY=VALUE.")
            key, _, labels[key] = pair.partition("=")
    return tuple(f"{key}={text}" for key, text in sorted(labels.items()))


def parse_volumes(value: Any) -> tuple[str, ...]:
    """A later volume replaces an earlier one at the same path."""
    volumes = {}
    for entry in [value] if isinstance(value, str) else value:
        match = re.fullmatch(r"([a-z0-9][a-z0-9.-]*):(/[^:]+)(?:(:ro)|:rw)?", parse_text(entry))
        if not match:
            raise UsageError(
                f"{entry!r} is not a volume. Write CLAIM:/PATH or CLAIM:/PATH:ro, where CLAIM "
                "names a PersistentVolumeClaim."
            )
        path = posixpath.normpath(match[2])
        volumes[path] = f"{match[1]}:{path}{match[3] or ''}"
    return tuple(volumes.values())


def parse_pod_template(value: Any) -> dict[str, Any]:
    """The `metadata` and `spec` of a file, or of a mapping. An edited file is another option."""
    if isinstance(value, Mapping):
        return _template(value)
    import yaml

    path = Path(parse_path(value))
    try:
        documents = [document for document in yaml.safe_load_all(read_text(path)) if document]
    except yaml.YAMLError as error:
        words = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UsageError(f"{path} is not valid YAML: {words}") from None
    if len(documents) != 1:
        raise UsageError(f"{path} holds {len(documents)} documents. Give exactly one Pod.")
    try:
        return _template(documents[0])
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _template(document: object) -> dict[str, Any]:
    if isinstance(document, Mapping) and document.get("kind") == "PodTemplate":
        document = document.get("template")
    choices = "Give a Pod, a PodTemplate, or just a pod's `spec:`."
    if not isinstance(document, Mapping):
        raise UsageError(f"This is not a Pod. {choices}")
    if (kind := document.get("kind", "Pod")) != "Pod":
        raise UsageError(f"Its kind is {kind!r}, not 'Pod'. {choices}")
    if strays := document.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}:
        raise UsageError(
            f"{strays.pop()!r} is out of place. A pod has `metadata:` and `spec:` at its top."
        )
    # YAML has dates and shared parts, which JSON lacks.
    plain = json.loads(json.dumps(dict(document), default=str))
    pod = _shaped(plain, {"metadata": _METADATA, "spec": _SPEC}, "")
    containers = pod.get("spec", {}).get("containers", [])
    if len(containers) > 1:
        raise UsageError(
            "A second container would keep the pod alive after its workers. Move it to "
            "initContainers, with restartPolicy: Always."
        )
    if any(container.keys() & {"command", "args"} for container in containers):
        raise UsageError("hvdnb sets the container's command. Remove `command` and `args`.")
    metadata = {key: part for key, part in pod.get("metadata", {}).items() if key in _METADATA}
    return {"metadata": metadata, "spec": pod.get("spec", {})}


def _shaped(value: Any, shape: Any, place: str) -> Any:
    """The value without its empty keys, if it has the shape."""
    if shape is None:
        return value
    if not isinstance(value, type(shape)):
        kind = "a list, with `- ` before each item" if isinstance(shape, list) else "`key: value`s"
        raise UsageError(f"{place[1:]} has to hold {kind}.")
    if isinstance(shape, list):
        return [_shaped(item, shape[0], f"{place}[{n}]") for n, item in enumerate(value)]
    return {
        key: _shaped(part, shape.get(key), f"{place}.{key}")
        for key, part in value.items()
        if part is not None
    }
