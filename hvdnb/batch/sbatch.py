"""A Slurm job file that holds the exported script, and starts it with `hvdnb run`."""

import math
import re
import shlex
import sys

from hvdnb.batch.resources import ALL_OPTIONS, Resources
from hvdnb.config.spec import SLURM_OPTIONS, ClusterSpec
from hvdnb.errors import UsageError
from hvdnb.launchers.slurm.launcher import gres_gpus
from hvdnb.system.processes import python_command

# With any of the others, `hvdnb run` would submit a second job.
START_OPTIONS = {*ALL_OPTIONS} - {*SLURM_OPTIONS, "launcher"} | {"module"}
_WARNING_SECONDS = 120
# Slurm may send its warning a minute early, which would take too much of a shorter job.
_SHORTEST_WARNED_MINUTES = 15


def write_sbatch(script: str, resources: Resources, name: str, max_restarts: int) -> str:
    spec = resources.spec
    directives = _directives(spec, name)
    if "checkpoint" in script and _minutes(spec.time) >= _SHORTEST_WARNED_MINUTES:
        directives.append(f"--signal=B:TERM@{_WARNING_SECONDS}")
    if spec.sbatch_args:
        directives.append(shlex.join(spec.sbatch_args))
    if not all(directive.isprintable() for directive in directives):
        raise UsageError("--sbatch-args holds a line break. Give it on one line.")
    restarts = ["--max-restarts", str(max_restarts)] * bool(max_restarts)
    command = python_command("hvdnb", "run", *restarts, "/dev/stdin", python=sys.executable)
    end = "END_OF_SCRIPT"
    while end in script:
        end += "_"
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {directive}" for directive in directives),
        f"cd {shlex.quote(str(resources.folder))} || exit",
        f"exec {shlex.join(command)} <<'{end}'",
        script + end,
    ]
    return "\n".join(lines) + "\n"


def _directives(spec: ClusterSpec, name: str) -> list[str]:
    """The request that `%hvd start` would make."""
    if spec.gpus and not spec.given("gres", "constraint", "sbatch_args"):
        raise UsageError("--gpus chooses among the GPUs that a job has. Add --gres gpu:N.")
    per_node = spec.per_node or gres_gpus(spec)
    needed_nodes = math.ceil(spec.workers / per_node) if spec.workers and per_node else None
    options = {
        "job-name": name,
        "nodes": spec.nodes or needed_nodes,
        "ntasks": spec.workers,
        "ntasks-per-node": spec.per_node if spec.workers else per_node,
        "cpus-per-task": spec.threads,
        **{k: getattr(spec, k) for k in ("partition", "time", "account", "constraint", "gres")},
    }
    directives = [f"--{key}={shlex.quote(str(value))}" for key, value in options.items() if value]
    return directives + ["--exclusive"] * (not spec.workers and not per_node)


def _minutes(limit: str | None) -> float:
    if not limit or not limit[0].isdecimal():
        return math.inf
    numbers = [int(number) for number in re.split("[-:]", limit)]
    if "-" in limit:
        return sum(n * unit for n, unit in zip(numbers, (1440, 60, 1), strict=False))
    return numbers[0] * 60 + numbers[1] if len(numbers) == 3 else numbers[0]
