"""What a new Slurm job asks for. A start, a dry run and an export all make this one request."""

import shlex

from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import UsageError
from hvdnb.launchers.scheduler_options import nodes_needed
from hvdnb.launchers.slurm.options import NEW_JOB_OPTIONS


def node_count(spec: ClusterSpec) -> int | None:
    if spec.gpus and not spec.given("gres", "constraint", "sbatch_args"):
        raise UsageError(
            "--gpus chooses among the GPUs that a job has. Ask for them with --gres gpu:N."
        )
    return nodes_needed(spec, spec.per_node or spec.gres_gpus)


def directives(spec: ClusterSpec, job_name: str) -> list[str]:
    """For `#SBATCH` lines."""
    per_node = spec.per_node or spec.gres_gpus
    options = {
        "job-name": job_name,
        "nodes": node_count(spec),
        "ntasks": spec.workers,
        "ntasks-per-node": spec.per_node if spec.workers else per_node,
        "cpus-per-task": spec.threads,
        **{name: getattr(spec, name) for name in NEW_JOB_OPTIONS},
    }
    lines = [f"--{name}={shlex.quote(str(value))}" for name, value in options.items() if value]
    if not spec.workers and not per_node:
        lines.append("--exclusive")
    return lines
