"""The one definition of the start options, for the magic, the command line and Python."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from itertools import combinations
from pathlib import Path
from typing import Any

from hvdnb.config.hosts import read_hostfile
from hvdnb.config.option_values import (
    one_of,
    parse_arguments,
    parse_environment,
    parse_gpus,
    parse_image,
    parse_mounts,
    parse_name,
    parse_paths,
    parse_ports,
    parse_program,
    parse_seed,
    parse_text,
)
from hvdnb.config.options import Options, flag, option, switch
from hvdnb.config.profiles import load_profile
from hvdnb.config.values import parse_count, parse_duration, parse_indices, parse_size
from hvdnb.errors import UsageError, suggestion
from hvdnb.launchers.table import LAUNCHER_OPTIONS, LAUNCHERS, LauncherOptions, launchers_taking

# What each framework takes, its default first.
_STRATEGIES = {"tensorflow": ("horovod", "tf"), "torch": ("ddp", "horovod"), "none": ("horovod",)}
_SIZE_OPTIONS = ("workers", "per_node", "per_socket")


@dataclass(frozen=True)
class _PlacementOptions(Options):
    """A class of their own, so that the help lists them before the launchers' options."""

    workers: int | None = option(
        None, parse_count, "N", "number of workers", short="-n", is_common=True
    )
    per_node: int | None = option(None, parse_count, "N", "workers on each host", is_common=True)
    per_socket: int | None = option(None, parse_count, "N", "workers on each CPU socket")
    per_gpu: int | None = option(None, parse_count, "N", "workers that share each GPU")
    gpus: tuple[int, ...] | None = option(
        None,
        parse_gpus,
        "0,2|none",
        "GPUs to use, by position among the visible ones",
        is_common=True,
    )
    cpus: tuple[int, ...] | None = option(None, parse_indices, "0-9", "CPUs to share out")
    threads: int | None = option(None, parse_count, "N", "cores and compute threads per worker")
    inter_threads: int | None = option(None, parse_count, "N", "operations run side by side")
    no_bind: bool = switch("do not pin workers to cores")
    launcher: str | None = option(
        None, one_of(*LAUNCHERS), "|".join(LAUNCHERS), "where the workers run", is_common=True
    )
    interface: str | None = option(None, parse_text, "NIC", "network interface between the hosts")
    ports: tuple[int, int] | None = option(
        None, parse_ports, "40000-40100", "the TCP ports that may be opened to other hosts"
    )
    connect_timeout: float = option(60.0, parse_duration, "60s", "how long to retry a host")


@dataclass(frozen=True)
class ClusterSpec(LauncherOptions, _PlacementOptions):
    """What to start. Build it with `from_options`, which checks and normalises the values."""

    container: str | None = option(
        None, parse_image, "IMAGE", "Apptainer or Singularity image", is_path=True
    )
    mount: tuple[str, ...] = option(
        (), parse_mounts, "SRC[:DST]", "folder to show in the container", adds_up=True, is_path=True
    )
    container_args: tuple[str, ...] = option(
        (), parse_arguments, "ARGS", "more arguments for `apptainer exec`"
    )
    python: str | None = option(
        None, parse_program, "PATH", "the workers' interpreter", is_path=True
    )
    mpiexec: str | None = option(
        None, parse_program, "PATH", "launcher of the site's own MPI", is_path=True
    )
    mpi_args: tuple[str, ...] = option((), parse_arguments, "ARGS", "more launcher arguments")
    env: tuple[str, ...] = option(
        (), parse_environment, "K[=V]", "environment variable for the workers", adds_up=True
    )
    sync: tuple[str, ...] = option(
        (), parse_paths, "PATH", "file or folder to keep up to date", adds_up=True, is_path=True
    )
    fusion_threshold: int | None = option(None, parse_size, "128MB", "Horovod's fusion buffer")
    framework: str = option(
        "tensorflow", one_of(*_STRATEGIES), "|".join(_STRATEGIES), "what the workers load"
    )
    strategy: str = option(
        "horovod",
        one_of("horovod", "tf", "ddp"),
        "horovod|tf|ddp",
        "tf also defines `strategy`; ddp is for torch",
    )
    legacy_keras: bool = switch("run Keras 2 (tf-keras) instead of Keras 3")
    seed: int | None = option(None, parse_seed, "N", "seed Python, NumPy and Keras on all ranks")
    no_drift_check: bool = switch("do not compare the ranks' models after a fit")
    name: str | None = option(
        None, parse_name, "NAME", "name for list, attach and stop", is_common=True
    )
    keep: bool = switch("let the workers outlive this kernel", is_common=True)
    idle_timeout: float | None = option(None, parse_duration, "30m", "stop when idle this long")
    restart_after: float = option(
        15.0, parse_duration, "15s", "restart workers that cannot be interrupted for this long"
    )
    profile: None = option(None, parse_text, "NAME", "options from hvdnb.toml", is_common=True)
    dry_run: bool = switch("print what would run, and start nothing")

    @classmethod
    def from_options(cls, *layers: Mapping[str, Any]) -> "ClusterSpec":
        """A later layer wins, as a start line does over its profile."""
        values: dict[str, Any] = {}
        for options in layers:
            values = _over(values, parse_options(options))
        values.setdefault("strategy", _STRATEGIES[values.get("framework", "tensorflow")][0])
        spec = cls(**values)
        spec._check()
        return spec

    def possible_launchers(self) -> list[str]:
        """Those that take all the given options, the usual one first."""
        return [self.launcher] if self.launcher else launchers_taking(self._launcher_options())

    def _launcher_options(self) -> list[str]:
        return [name for name in LAUNCHER_OPTIONS if getattr(self, name)]

    def _check(self) -> None:
        self._check_one_launcher()
        if check := LAUNCHERS[self.possible_launchers()[0]].check:
            check(self)
        self._check_framework()
        if self.per_socket and (others := self.given("workers", "per_node")):
            raise UsageError(f"{others[0]} and --per-socket both set the size. Give one of them.")
        if self.per_gpu and self.gpus == ():
            raise UsageError("--per-gpu needs GPUs. Leave it out, or --gpus none.")
        if not self.container and (extras := self.given("mount", "container_args")):
            raise UsageError(f"{extras[0]} is for a container. Add --container IMAGE.")

    def _check_one_launcher(self) -> None:
        usual = {name: launchers_taking([name])[0] for name in self._launcher_options()}
        for one, other in combinations(usual, 2):
            if not launchers_taking([one, other]):
                raise UsageError(
                    f"{flag(one)} is for {LAUNCHERS[usual[one]].title}, and {flag(other)} for "
                    f"{LAUNCHERS[usual[other]].title}. Leave one of them out."
                )
        for name, launcher in usual.items():
            if self.launcher and self.launcher not in launchers_taking([name]):
                raise UsageError(
                    f"{flag(name)} needs --launcher {launcher}. Leave one of them out."
                )

    def _check_framework(self) -> None:
        if self.strategy == "ddp" and self.framework != "torch":
            raise UsageError("--strategy ddp is PyTorch's. Add --framework torch.")
        flags = self.given("legacy_keras")
        if not self.uses_horovod:
            flags += self.given("fusion_threshold")
        if self.strategy not in _STRATEGIES[self.framework]:
            flags.append(f"--strategy {self.strategy}")
        if flags and self.framework != "tensorflow":
            raise UsageError(
                f"{flags[0]} needs TensorFlow. Leave it out, or --framework {self.framework}."
            )

    @property
    def uses_horovod(self) -> bool:
        return self.framework != "none" and self.strategy != "ddp"

    @property
    def workers_per_gpu(self) -> int:
        return self.per_gpu or 1

    @property
    def environment(self) -> dict[str, str]:
        return dict(entry.split("=", 1) for entry in self.env)

    @property
    def framework_variables(self) -> dict[str, str]:
        """The options that Horovod and TensorFlow read from the environment as they load."""
        variables = {}
        if self.fusion_threshold is not None:
            variables["HOROVOD_FUSION_THRESHOLD"] = str(self.fusion_threshold)
        if self.legacy_keras:
            variables["TF_USE_LEGACY_KERAS"] = "1"
        return variables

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


# By name: what each was declared with.
OPTIONS = {each.name: each.metadata for each in fields(ClusterSpec)}


def parse_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The given options alone, with their profile's. Paths no longer depend on the folder."""
    values = _parse_all(options)
    profile = values.pop("profile", None)
    return _over(_profile_values(profile), values) if profile else values


def _parse_all(options: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, value in options.items():
        if name not in OPTIONS:
            raise UsageError(f"There is no option {name!r}. {suggestion(name, OPTIONS)}")
        if value is not None:
            try:
                values[name] = OPTIONS[name]["parse"](value)
            except (UsageError, TypeError) as error:
                raise UsageError(f"{flag(name)}: {error}") from None
    if hostfile := values.pop("hostfile", None):
        if "hosts" in values:
            raise UsageError("--hosts and --hostfile both name the hosts. Give one of them.")
        values["hosts"] = read_hostfile(Path(hostfile))
    return values


def _profile_values(name: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    known = {key: meta["is_path"] for key, meta in OPTIONS.items() if key != "profile"}
    for path, options in load_profile(name, known):
        try:
            values = _over(values, _parse_all(options))
        except UsageError as error:
            raise UsageError(f"{path}: profile {name!r}: {error}") from None
    return values


def _over(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Any size replaces any other, one launcher's options another's, and lists add up."""
    replaced = set(_SIZE_OPTIONS) if above.keys() & set(_SIZE_OPTIONS) else set()
    wanted = _launchers_for(above)
    if wanted and not set(wanted) & set(_launchers_for(below)):
        replaced |= {"launcher", *LAUNCHER_OPTIONS} - set(LAUNCHERS[wanted[0]].option_names)
    below = {name: value for name, value in below.items() if name not in replaced}
    added = {
        name: meta["parse"](below[name] + above[name])
        for name, meta in OPTIONS.items()
        if meta["adds_up"] and name in below and name in above
    }
    return below | above | added


def _launchers_for(values: Mapping[str, Any]) -> list[str]:
    if launcher := values.get("launcher"):
        return [launcher]
    return launchers_taking(name for name, value in values.items() if value)
