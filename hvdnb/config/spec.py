"""The one definition of the start options, for the magic, the command line and Python."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from hvdnb.config.hosts import Host, parse_hosts, read_hostfile
from hvdnb.config.option_values import (
    one_of,
    parse_arguments,
    parse_environment,
    parse_gpus,
    parse_image,
    parse_modules,
    parse_mounts,
    parse_name,
    parse_path,
    parse_program,
    parse_seed,
    parse_switch,
    parse_text,
    parse_time_limit,
)
from hvdnb.config.pod_options import (
    parse_namespace,
    parse_node_selector,
    parse_pod_cpus,
    parse_pod_image,
    parse_pod_memory,
    parse_pod_template,
    parse_volumes,
)
from hvdnb.config.values import parse_count, parse_duration, parse_indices, parse_size
from hvdnb.errors import UsageError, suggestion

SLURM_OPTIONS = (
    "nodes",
    "partition",
    "time",
    "account",
    "constraint",
    "gres",
    "module",
    "sbatch_args",
)
KUBERNETES_OPTIONS = (
    "image",
    "namespace",
    "pod_template",
    "pod_cpus",
    "pod_memory",
    "pod_gpus",
    "node_selector",
    "volume",
)
# Each of these options chooses its launcher.
LAUNCHER_OPTIONS = {
    "local": (),
    "ssh": ("hosts", "hostfile", "ssh_args"),
    "slurm": SLURM_OPTIONS,
    "kubernetes": KUBERNETES_OPTIONS,
}
# With what to use instead.
_NOT_FOR_PODS = {
    "cpus": "Kubernetes chooses the cores; ask for a number of them with --pod-cpus",
    "per_socket": "Set the workers in each pod with --per-node",
    "container": "Name the pods' image with --image",
    "mount": "Use --volume CLAIM:PATH",
    "container_args": "Use --pod-template FILE",
}
_ADDING_UP = {"env", "mount", "module", "node_selector", "volume"}
_SIZE_OPTIONS = ("workers", "per_node", "per_socket")


def _option(default: Any, parse: Callable[[Any], Any], metavar: str, help: str, **more: Any) -> Any:
    return field(default=default, metadata=dict(parse=parse, metavar=metavar, help=help, **more))


def _switch(help: str) -> Any:
    return _option(False, parse_switch, "", help)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class ClusterSpec:
    """What to start. Build it with `from_options`, which checks and normalises the values."""

    workers: int | None = _option(None, parse_count, "N", "number of workers", short="-n")
    per_node: int | None = _option(None, parse_count, "N", "workers on each host")
    per_socket: int | None = _option(None, parse_count, "N", "workers on each CPU socket")
    gpus: tuple[int, ...] | None = _option(
        None, parse_gpus, "0,2|none", "GPUs to use, by position among the visible ones"
    )
    cpus: tuple[int, ...] | None = _option(None, parse_indices, "0-9", "CPUs to share out")
    threads: int | None = _option(None, parse_count, "N", "cores and compute threads per worker")
    inter_threads: int | None = _option(None, parse_count, "N", "operations run side by side")
    no_bind: bool = _switch("do not pin workers to cores")
    hosts: tuple[Host, ...] | None = _option(
        None, parse_hosts, "a:2,b:2", "ssh hosts, and the workers on each", short="-H", repeats=True
    )
    # Read into `hosts`, as `profile` is read into the other options.
    hostfile: None = _option(None, parse_path, "FILE", "ssh hosts, one a line")
    interface: str | None = _option(None, parse_text, "NIC", "network interface between the hosts")
    ssh_args: tuple[str, ...] = _option((), parse_arguments, "ARGS", "more arguments for ssh")
    connect_timeout: float = _option(60.0, parse_duration, "60s", "how long to retry a host")
    launcher: str | None = _option(
        None, one_of(*LAUNCHER_OPTIONS), "|".join(LAUNCHER_OPTIONS), "where the workers run"
    )
    nodes: int | None = _option(None, parse_count, "N", "Slurm: number of nodes", short="-N")
    partition: str | None = _option(None, parse_text, "NAME", "Slurm: partition")
    time: str | None = _option(None, parse_time_limit, "1:30:00", "Slurm: time limit")
    account: str | None = _option(None, parse_text, "NAME", "Slurm: account")
    constraint: str | None = _option(None, parse_text, "FEATURES", "Slurm: node features")
    gres: str | None = _option(None, parse_text, "gpu:2", "Slurm: generic resources per node")
    module: tuple[str, ...] = _option(
        (), parse_modules, "NAME", "Slurm: module to load on the nodes", repeats=True
    )
    sbatch_args: tuple[str, ...] = _option((), parse_arguments, "ARGS", "Slurm: more arguments")
    image: str | None = _option(None, parse_pod_image, "IMAGE", "Kubernetes: the pods' image")
    namespace: str | None = _option(None, parse_namespace, "NAME", "Kubernetes: namespace")
    pod_template: Mapping[str, Any] | None = _option(
        None, parse_pod_template, "FILE", "Kubernetes: a pod in YAML, to start from"
    )
    pod_cpus: float | None = _option(None, parse_pod_cpus, "N", "Kubernetes: CPUs of each pod")
    pod_memory: str | None = _option(
        None, parse_pod_memory, "8Gi", "Kubernetes: memory of each pod"
    )
    pod_gpus: int | None = _option(None, parse_count, "N", "Kubernetes: NVIDIA GPUs of each pod")
    node_selector: tuple[str, ...] = _option(
        (), parse_node_selector, "K=V", "Kubernetes: label that the nodes must have", repeats=True
    )
    volume: tuple[str, ...] = _option(
        (), parse_volumes, "CLAIM:PATH", "Kubernetes: volume claim to mount", repeats=True
    )
    container: str | None = _option(None, parse_image, "IMAGE", "Apptainer or Singularity image")
    mount: tuple[str, ...] = _option(
        (), parse_mounts, "SRC[:DST]", "folder to show in the container", repeats=True
    )
    container_args: tuple[str, ...] = _option(
        (), parse_arguments, "ARGS", "more arguments for `apptainer exec`"
    )
    python: str | None = _option(None, parse_program, "PATH", "the workers' interpreter")
    mpiexec: str | None = _option(None, parse_program, "PATH", "launcher of the site's own MPI")
    mpi_args: tuple[str, ...] = _option((), parse_arguments, "ARGS", "more launcher arguments")
    env: tuple[str, ...] = _option(
        (), parse_environment, "K[=V]", "environment variable for the workers", repeats=True
    )
    fusion_threshold: int | None = _option(None, parse_size, "128MB", "Horovod's fusion buffer")
    framework: str = _option(
        "tensorflow", one_of("tensorflow", "none"), "tensorflow|none", "what the workers load"
    )
    strategy: str = _option(
        "horovod", one_of("horovod", "tf"), "horovod|tf", "tf also defines `strategy`"
    )
    legacy_keras: bool = _switch("run Keras 2 (tf-keras) instead of Keras 3")
    seed: int | None = _option(None, parse_seed, "N", "seed Python, NumPy and Keras on all ranks")
    no_drift_check: bool = _switch("do not compare the ranks' models after a fit")
    name: str | None = _option(None, parse_name, "NAME", "name for list, attach and stop")
    keep: bool = _switch("let the workers outlive this kernel")
    idle_timeout: float | None = _option(None, parse_duration, "30m", "stop when idle this long")
    restart_after: float = _option(
        15.0, parse_duration, "15s", "restart workers that cannot be interrupted for this long"
    )
    profile: None = _option(None, parse_text, "NAME", "options from hvdnb.toml")
    dry_run: bool = _switch("print what would run, and start nothing")

    @classmethod
    def from_options(cls, *layers: Mapping[str, Any]) -> "ClusterSpec":
        """A later layer wins, as a start line does over its profile."""
        values: dict[str, Any] = {}
        for options in layers:
            values = _over(values, parse_options(options))
        spec = cls(**values)
        spec._check()
        return spec

    def given(self, *names: str) -> list[str]:
        """The flags of those of the options that are set."""
        return [flag(name) for name in names if getattr(self, name)]

    @property
    def uses_kubernetes(self) -> bool:
        return self.launcher == "kubernetes" or bool(self.given(*KUBERNETES_OPTIONS))

    def _check(self) -> None:
        if self.uses_kubernetes:
            self._check_pods()
        if self.framework == "none":
            self._check_no_framework()
        if self.per_socket and (others := self.given("workers", "per_node")):
            raise UsageError(f"{others[0]} and --per-socket both set the size. Give one of them.")
        if self.nodes and self.workers and self.workers < self.nodes:
            raise UsageError(
                f"-n {self.workers} would leave some of the {self.nodes} nodes empty. "
                "Raise -n, or lower -N."
            )
        if not self.container and (extras := self.given("mount", "container_args")):
            raise UsageError(f"{extras[0]} is for a container. Add --container IMAGE.")
        asked = {launcher: self.given(*names) for launcher, names in LAUNCHER_OPTIONS.items()}
        if asked["ssh"] and asked["slurm"]:
            raise UsageError(
                f"{asked['ssh'][0]} is for ssh hosts, and {asked['slurm'][0]} for Slurm. Give one "
                "of them; to choose Slurm's nodes, use --sbatch-args=--nodelist=a,b."
            )
        for launcher, flags in asked.items():
            if flags and self.launcher not in (None, launcher):
                raise UsageError(f"{flags[0]} needs --launcher {launcher}. Leave one of them out.")
        if not self.hosts and (self.ssh_args or self.launcher == "ssh"):
            raise UsageError("ssh needs hosts. Add -H a:2,b:2 or --hostfile FILE.")

    def _check_no_framework(self) -> None:
        flags = self.given("legacy_keras", "fusion_threshold")
        if self.strategy == "tf":
            flags.append("--strategy tf")
        if flags:
            raise UsageError(f"{flags[0]} needs TensorFlow. Leave it out, or --framework none.")

    def _check_pods(self) -> None:
        own = self.given(*KUBERNETES_OPTIONS) or ["--launcher kubernetes"]
        if others := self.given(*LAUNCHER_OPTIONS["ssh"], *SLURM_OPTIONS):
            raise UsageError(
                f"{own[0]} is for Kubernetes, and {others[0]} is not. Leave one of them out."
            )
        if self.launcher not in (None, "kubernetes"):
            return  # Refused with the other launchers' options.
        for name, remedy in _NOT_FOR_PODS.items():
            if self.given(name):
                raise UsageError(f"{flag(name)} is not for Kubernetes. {remedy}.")
        containers = self.pod_template["spec"].get("containers", []) if self.pod_template else []
        if not (self.image or any(container.get("image") for container in containers)):
            raise UsageError("Kubernetes needs an image that has hvdnb. Add --image IMAGE.")

    @property
    def environment(self) -> dict[str, str]:
        return dict(entry.split("=", 1) for entry in self.env)

    def check_environment(self) -> None:
        """Refuses what a start would overwrite. A running cluster's record is not held to this."""
        environment = self.environment
        backend = environment.get("KERAS_BACKEND", "tensorflow")
        if self.framework == "tensorflow" and backend != "tensorflow":
            raise UsageError(
                f"--env KERAS_BACKEND={backend} cannot be used, since the workers' collectives "
                "are TensorFlow operations. Leave it out."
            )
        by_rank = ["RANK", "LOCAL_RANK", "WORLD_SIZE"]
        if self.strategy == "tf":
            by_rank.append("TF_CONFIG")
        for name in by_rank:
            if name in environment:
                raise UsageError(
                    f"--env {name} cannot be used, since hvdnb sets it for each rank. Leave it out."
                )


def parse_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The given options alone, with their profile's. Paths no longer depend on the folder."""
    values = _parse_all(options)
    profile = values.pop("profile", None)
    return _over(_profile_values(profile), values) if profile else values


def _parse_all(options: Mapping[str, Any]) -> dict[str, Any]:
    parsers = {option.name: option.metadata["parse"] for option in fields(ClusterSpec)}
    values = {}
    for name, value in options.items():
        if name not in parsers:
            raise UsageError(f"There is no option {name!r}. {suggestion(name, parsers)}")
        if value is not None:
            try:
                values[name] = parsers[name](value)
            except (UsageError, TypeError) as error:
                raise UsageError(f"{flag(name)}: {error}") from None
    if hostfile := values.pop("hostfile", None):
        if "hosts" in values:
            raise UsageError("--hosts and --hostfile both name the hosts. Give one of them.")
        values["hosts"] = read_hostfile(Path(hostfile))
    return values


def _profile_values(name: str) -> dict[str, Any]:
    from hvdnb.config.profiles import load_profile

    values: dict[str, Any] = {}
    known = [option.name for option in fields(ClusterSpec) if option.name != "profile"]
    for path, options in load_profile(name, known):
        try:
            values = _over(values, _parse_all(options))
        except UsageError as error:
            raise UsageError(f"{path}: profile {name!r}: {error}") from None
    return values


def _over(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Any size replaces any other, one launcher's options another's, and lists add up."""
    replaced = set(_SIZE_OPTIONS) if above.keys() & set(_SIZE_OPTIONS) else set()
    for launcher, own in LAUNCHER_OPTIONS.items():
        if above.get("launcher") == launcher or above.keys() & set(own):
            others = (names for other, names in LAUNCHER_OPTIONS.items() if other != launcher)
            replaced.update(["launcher"], *others)
    below = {name: value for name, value in below.items() if name not in replaced}
    added = {
        option.name: option.metadata["parse"](below[option.name] + above[option.name])
        for option in fields(ClusterSpec)
        if option.name in _ADDING_UP & below.keys() & above.keys()
    }
    return below | above | added
