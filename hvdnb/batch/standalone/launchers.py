"""What other launchers tell their processes."""

import os

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "HOROVOD_SIZE")


def announced_size() -> int | None:
    """How many ranks were started, or None without a launcher."""
    sizes = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    size = next((int(size) for size in sizes if size.isdecimal()), None)
    tasks, has_pmix = os.environ.get("SLURM_STEP_NUM_TASKS", ""), "PMIX_RANK" in os.environ
    # A step of one task is also what `srun --pty bash` makes, with whatever is started in it.
    if not size and tasks.isdecimal() and (int(tasks) > 1 or has_pmix):
        return int(tasks)
    return size or (0 if has_pmix else None)
