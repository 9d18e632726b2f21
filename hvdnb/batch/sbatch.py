"""A Slurm job file that holds the exported script, and starts it with `hvdnb run`."""

import shlex
import sys

from hvdnb.batch.resources import Resources
from hvdnb.config.spec import OPTIONS
from hvdnb.errors import UsageError
from hvdnb.launchers.slurm import request
from hvdnb.launchers.table import LAUNCHERS
from hvdnb.system.processes import python_command

# With any of the others, `hvdnb run` would submit a second job.
START_OPTIONS = OPTIONS.keys() - {*LAUNCHERS["slurm"].option_names, "launcher"} | {"module"}
_WARNING_SECONDS = 120
# Slurm may send its warning a minute early, which would take too much of a shorter job.
_SHORTEST_WARNED_SECONDS = 900


def write_sbatch(script: str, resources: Resources, name: str, max_restarts: int) -> str:
    spec = resources.spec
    directives = request.directives(spec, name)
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
        f"exec {shlex.join(command)} <<'{end}'",
        script + end,
    ]
    return "\n".join(lines) + "\n"
