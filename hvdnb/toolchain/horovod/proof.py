"""Proves a Horovod with a two-rank allreduce, and remembers what has been proved."""

import os
import sys
from pathlib import Path

from hvdnb.placement.gpus import MASKS
from hvdnb.toolchain.environment import Horovod, installed_tensorflow, package_folder
from hvdnb.toolchain.mpi.guard import guard_settings
from hvdnb.toolchain.mpi.installation import Mpi
from hvdnb.toolchain.mpi.mpiexec import local_command, local_settings, outside_any_job
from hvdnb.toolchain.process import Log
from hvdnb.toolchain.store import digest, environment_folder, read_record, write_record

# Generous, because importing TensorFlow from a cold network file system takes minutes.
_TIMEOUT = 600


def local_environment(mpi: Mpi) -> dict[str, str]:
    return local_settings(mpi) | outside_any_job(os.environ) | mpi.environment | guard_settings()


def prove(horovod: Horovod, mpi: Mpi, log: Log, *, nccl: bool) -> str | None:
    """Returns None on success, else the lines of output that say why not."""
    script = Path(__file__).with_name("two_ranks.py")
    command = [*local_command(mpi, 2), sys.executable, "-P", str(script)]
    # GPUs may be busy or absent where setup runs, so the tensors stay on the CPU.
    environment = local_environment(mpi) | dict.fromkeys(MASKS, "-1")
    environment.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if search_path := environment.get("PYTHONPATH"):  # the ranks run in another folder
        environment["PYTHONPATH"] = ":".join(map(os.path.abspath, search_path.split(":")))
    stamp = _stamp(horovod, mpi)
    stamp.unlink(missing_ok=True)
    outcome = log.run([*command, "--nccl"] if nccl else command, environment, timeout=_TIMEOUT)
    if not outcome.succeeded:
        return outcome.complaint()
    write_record(stamp, {"horovod": str(horovod.folder), "mpiexec": mpi.mpiexec, "nccl": nccl})
    return None


def is_proved(horovod: Horovod, mpi: Mpi, *, nccl: bool) -> bool:
    record = read_record(_stamp(horovod, mpi))
    return bool(record) and (bool(record.get("nccl")) or not nccl)


def _stamp(horovod: Horovod, mpi: Mpi) -> Path:
    """Named after all that took part, so that replacing any of it calls for a new proof."""
    tensorflow, mpi4py = installed_tensorflow(), package_folder("mpi4py")
    files = [horovod.extension, Path(mpi.library), mpi4py and mpi4py / "__init__.py"]
    states = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file]
    parts = [states, tensorflow.distributions, tensorflow.library_size, mpi.mpiexec, mpi.version]
    return environment_folder() / "proofs" / f"{digest(parts)}.json"
