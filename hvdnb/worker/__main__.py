"""What the MPI launcher runs for each rank: `python -m hvdnb.worker FOLDER`."""

import os
import socket
import sys
from pathlib import Path

from hvdnb.errors import EndReason
from hvdnb.protocol.endings import Ending
from hvdnb.protocol.worker_config import FOLDER_VARIABLE, WorkerConfig
from hvdnb.system.logs import log_to_folder
from hvdnb.system.processes import python_command
from hvdnb.worker.pinning import pin
from hvdnb.worker.sentinel import fork_watched_worker

# Set by the launcher, they would send an image's own MPI to the host's files.
_HOSTS_MPI_FOLDERS = ("OPAL_PREFIX", "PMIX_PREFIX", "PMIX_INSTALL_PREFIX", "PRTE_PREFIX")
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")


def main() -> None:
    folder = Path(os.environ.pop(FOLDER_VARIABLE, sys.argv[1]))
    config = WorkerConfig.read(folder)
    # MPI's launcher gives rank 0 a pipe that may never end, and nobody writes to.
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    # MPI cannot be asked yet, as it starts threads. The answer is checked against MPI later.
    rank = next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0)
    if rank not in config.placements:
        reason = f"{config.mpiexec} put rank {rank} on {socket.gethostname()}, against the plan."
        reason += " Take any mapping options out of --mpi-args."
        os.write(1, Ending(EndReason.FAILED, reason).as_line())
        sys.exit(1)
    placement = config.placements[rank]
    pin(placement, config.spec)
    if (placement.gpu or "").startswith("MIG-"):  # A process can see only one instance.
        os.environ[config.gpu_mask] = placement.gpu or ""
    # tf.distribute's server would run anyone's operations. Other servers are the user's business.
    if config.spec.strategy == "tf":
        os.environ["HVDNB_GUARD_PORT"] = "0"  # None, until the server has chosen one.
    elif os.environ.pop("HVDNB_GUARD", None) is not None:
        os.environ["LD_PRELOAD"] = os.environ["LD_PRELOAD"].partition(":")[2]
    log_to_folder(folder, f"sentinel {rank}")
    fork_watched_worker(rank, placement.host, folder, config.agent if config.rescues else None)
    if config.container:
        arguments = python_command("hvdnb.worker.boot", folder, rank)[1:]
        environment = os.environ | config.container_variables
        if environment["MPI4PY_LIBMPI"] != os.environ.get("MPI4PY_LIBMPI"):
            environment = {k: v for k, v in environment.items() if k not in _HOSTS_MPI_FOLDERS}
        os.execvpe(config.container[0], [*config.container, *arguments], environment)

    from hvdnb.worker.boot import boot

    boot(folder, rank)


if __name__ == "__main__":
    main()
