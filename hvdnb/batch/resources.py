"""The start options of an exported job: the notebook's, under those of the command line."""

import os
import shlex
from collections.abc import Collection, Mapping
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hvdnb.config.options import flag
from hvdnb.config.spec import ClusterSpec, parse_options
from hvdnb.config.start_line import write_line
from hvdnb.config.values import format_indices
from hvdnb.errors import UsageError

# They are about the notebook's life, which a job does not share.
LIFETIME_OPTIONS = ("name", "keep", "idle_timeout", "dry_run")
# A rank carries these out by itself, whoever has started it.
RANK_OPTIONS = (
    "per_gpu",
    "gpus",
    "threads",
    "inter_threads",
    "no_bind",
    "env",
    "fusion_threshold",
    "framework",
    "strategy",
    "legacy_keras",
    "seed",
    "no_drift_check",
    "restart_after",
)


@dataclass(frozen=True)
class Resources:
    """What an exported job asks for."""

    spec: ClusterSpec
    # The notebook's folder.
    folder: Path
    # Variables given without a value. They may be secrets, so the job reads them where it runs.
    inherited: tuple[str, ...]
    # The notebook's flags that are for another launcher.
    dropped: tuple[str, ...]
    pod_template_file: str | None

    @classmethod
    def of(
        cls, line: Mapping[str, Any], command: Mapping[str, Any], folder: Path, launcher: str | None
    ) -> "Resources":
        entries = [*line.get("env", ()), *command.get("env", ())]
        valued = {entry.partition("=")[0] for entry in entries if "=" in entry}
        line, command = (
            {**options, "env": [entry for entry in options.get("env", ()) if "=" in entry]}
            for options in (line, command)
        )
        template = command.get("pod_template") and os.path.abspath(command["pod_template"])
        template = template or (line.get("pod_template") and str(folder / line["pod_template"]))
        above = parse_options(command)
        if launcher and above.setdefault("launcher", launcher) != launcher:
            raise UsageError(f"This kind of job is for {launcher}. Leave --launcher out.")
        if launcher == "slurm" and "image" in above:
            raise UsageError(
                "--image is for --to job, mpijob or tfjob. Under Slurm, use --container."
            )
        with chdir(folder):
            below = parse_options(line)
        spec = ClusterSpec.from_options(below, above)
        dropped = [name for name in below if below[name] and not getattr(spec, name)]
        if dropped and not spec.given("workers", "per_socket", "nodes", "hosts"):
            spec = replace(spec, workers=_size(ClusterSpec(**below), spec.per_node))
        # A profile's valueless variables have been filled in by now.
        names = {entry for entry in entries if "=" not in entry}
        names |= {name for name, value in spec.environment.items() if os.environ.get(name) == value}
        inherited = tuple(sorted(names - valued))
        env = tuple(entry for entry in spec.env if entry.partition("=")[0] not in inherited)
        flags = tuple(flag(name) for name in dropped if name not in above)
        return cls(replace(spec, env=env), folder, inherited, flags, template)

    def start_line(self, names: Collection[str]) -> str:
        wanted = [name for name in names if name not in LIFETIME_OPTIONS]
        return write_line({name: self._text(name) for name in wanted}, is_for_script=True)

    def _text(self, name: str) -> bool | str | list[str] | None:
        value = getattr(self.spec, name)
        if name == "env":
            return [*value, *self.inherited]
        usual = ClusterSpec.from_options({"framework": self.spec.framework})
        if value == getattr(usual if name == "strategy" else ClusterSpec(), name):
            return None
        if value is True:
            return True
        if name in ("gpus", "cpus"):
            return format_indices(value) or "none"
        if name == "ports":
            return f"{value[0]}-{value[1]}"
        if name == "hosts":
            return ",".join(f"{h.address}:{h.slots}" if h.slots else h.address for h in value)
        if name.endswith("_args"):
            return shlex.join(value)
        if name == "pod_template":
            if not self.pod_template_file:
                raise UsageError("Name the profile's pod template with --pod-template FILE.")
            return self.pod_template_file
        if isinstance(value, float):
            return f"{value:f}".rstrip("0").rstrip(".")
        return list(value) if isinstance(value, tuple) else str(value)


def size_notes(line: Mapping[str, Any], command: Mapping[str, Any]) -> list[str]:
    """More machines do not change the notebook's -n, and with it the global batch, unasked."""
    has_size = command.keys() & {"workers", "per_node", "per_socket"}
    has_machines = command.keys() & {"nodes", "gres", "hosts", "hostfile", "pod_gpus"}
    if line.get("workers") and has_machines and not has_size:
        return [f"the notebook's -n {line['workers']} still holds. For more workers, give -n."]
    return []


def _size(spec: ClusterSpec, per_node: int | None) -> int | None:
    """The number of workers that another launcher's options imply, if they do."""
    per_node = per_node or spec.gres_gpus * spec.workers_per_gpu
    slots = [per_node or host.slots or 0 for host in spec.hosts or ()]
    return (sum(slots) if all(slots) else 0) or (spec.nodes or 1) * per_node or None
