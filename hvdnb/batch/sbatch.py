"""A Slurm job file that holds the exported script, and starts it with `hvdnb run`."""

import os
import shlex
import sys

from hvdnb.batch.resources import Resources
from hvdnb.config.spec import OPTIONS, ClusterSpec
from hvdnb.errors import UsageError
from hvdnb.launchers.scheduler import load_modules
from hvdnb.launchers.slurm import request
from hvdnb.launchers.table import LAUNCHERS
from hvdnb.system.processes import python_command

# With any of the others, `hvdnb run` would submit a second job.
START_OPTIONS = OPTIONS.keys() - {*LAUNCHERS["slurm"].option_names, "launcher"} | {"module"}
# Each wins over the `#SBATCH` line of the option.
_OVERRIDING_VARIABLES = {
    "partition": "SBATCH_PARTITION",
    "time": "SBATCH_TIMELIMIT",
    "account": "SBATCH_ACCOUNT",
    "constraint": "SBATCH_CONSTRAINT",
    "gres": "SBATCH_GRES",
    "mem": "SBATCH_MEM_PER_NODE",
}
_WARNING_SECONDS = 120
# Slurm may send its warning a minute early, which would take too much of a shorter job.
_SHORTEST_WARNED_SECONDS = 900


def write_sbatch(script: str, resources: Resources, name: str, max_restarts: int) -> str:
    spec = resources.spec
    directives = [_quoted(word) for word in request.arguments(spec, name)]
    directives += request.wishes(spec)[:1]
    limit = spec.time_limit_seconds
    if "checkpoint" in script and (limit is None or limit >= _SHORTEST_WARNED_SECONDS):
        directives.append(f"--signal=B:TERM@{_WARNING_SECONDS}")
    if spec.sbatch_args:
        directives.append(shlex.join(spec.sbatch_args))
    if not all(directive.isprintable() for directive in directives):
        raise UsageError("--sbatch-args holds a line break. Give it on one line.")
    restarts = ["--max-restarts", str(max_restarts)] if max_restarts else []
    command = python_command("hvdnb", "run", *restarts, "/dev/stdin", python=sys.executable)
    end = "END_OF_SCRIPT"
    while end in script:
        end += "_"
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {directive}" for directive in directives),
        f"cd {shlex.quote(str(resources.folder))} || exit",
        # Python itself may need them, where a site passes no variables to jobs.
        *([f"{load_modules(spec.module)} || exit"] if spec.module else []),
        f"exec {shlex.join(command)} <<'{end}'",
        script + end,
    ]
    return "\n".join(lines) + "\n"


def override_notes(spec: ClusterSpec) -> list[str]:
    return [
        f"{variable}={os.environ[variable]} is set, and wins over the file's --{name}={value}. "
        "Unset it before you run sbatch."
        for name, variable in _OVERRIDING_VARIABLES.items()
        if (value := getattr(spec, name)) and os.environ.get(variable, value) != value
    ]


def _quoted(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return name + equals + shlex.quote(value) if equals else name
