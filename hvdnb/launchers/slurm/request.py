"""What a new Slurm job asks for. A start, a dry run and an export all make this one request."""

import re

from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import UsageError
from hvdnb.launchers.scheduler_options import nodes_needed
from hvdnb.launchers.slurm.options import NEW_JOB_OPTIONS

# One CPU cannot both read the input and keep a GPU busy.
_CPUS_FOR_A_GPU = (4, 2)
# Beginnings of sbatch's flags.
_CPU_FLAGS = ("cpus-per-", "mincpus", "exclusive")
_SIZE_FLAGS = ("ntasks", "gpus", "tres-per-task", *_CPU_FLAGS)
_MEMORY_FLAGS = ("mem-per-",)
# Slurm takes none of these together with --hint.
_THREAD_FLAGS = ("hint", "threads-per-core", "ntasks-per-core", "extra-node-info")


def node_count(spec: ClusterSpec) -> int | None:
    if spec.gpus and not spec.given("gres", "constraint", "sbatch_args"):
        raise UsageError(
            "--gpus chooses among the GPUs that a job has. Ask for them with --gres gpu:N."
        )
    return nodes_needed(spec, spec.per_node or spec.gres_gpus * spec.workers_per_gpu)


def arguments(spec: ClusterSpec, job_name: str) -> list[str]:
    """For `sbatch`, before the user's own."""
    per_node = spec.per_node or spec.gres_gpus * spec.workers_per_gpu
    options = {
        "job-name": job_name,
        "nodes": node_count(spec),
        "ntasks": spec.workers,
        "ntasks-per-node": spec.per_node if spec.workers else per_node,
        "cpus-per-task": spec.threads,
        **{name: getattr(spec, name) for name in NEW_JOB_OPTIONS},
    }
    if _user_sets(spec, _MEMORY_FLAGS):  # Slurm refuses both.
        options["mem"] = None
    words = [f"--{name}={value}" for name, value in options.items() if value]
    if spec.threads and not _user_sets(spec, _THREAD_FLAGS):
        words.append("--hint=nomultithread")  # Slurm counts each hardware thread as a CPU.
    if _takes_whole_nodes(spec):
        words.append("--exclusive")
    return words


def wishes(spec: ClusterSpec) -> list[str]:
    """Defaults that not every site grants, the best first. A job asks for at most one."""
    if _takes_whole_nodes(spec):
        has_memory = spec.mem or "mem" in spec.sbatch_flags or _user_sets(spec, _MEMORY_FLAGS)
        return [] if has_memory else ["--mem=0"]  # --exclusive gives the CPUs, not the memory.
    if spec.threads or _user_sets(spec, _CPU_FLAGS):
        return []
    # Once tasks are counted, --mincpus only chooses among the nodes.
    return [f"--cpus-per-gpu={cpus}" for cpus in _CPUS_FOR_A_GPU if spec.gres_gpus]


def _takes_whole_nodes(spec: ClusterSpec) -> bool:
    gres = spec.sbatch_flags.get("gres") or spec.gres or ""
    asks_for_gpus = re.search(r"(^|,)(gres[:/])?(gpu|shard|mps)\b", gres)
    return not (spec.workers or spec.per_node or asks_for_gpus or _user_sets(spec, _SIZE_FLAGS))


def _user_sets(spec: ClusterSpec, beginnings: tuple[str, ...]) -> bool:
    return any(name.startswith(beginnings) for name in spec.sbatch_flags)
