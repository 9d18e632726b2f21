"""All facts about this host, as the notebook's process or a worker sees them."""

import os
import re
import resource
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata

from hvdnb import toolchain
from hvdnb.errors import HvdnbError, SetupError
from hvdnb.placement.gpus import NVIDIA_MASK
from hvdnb.placement.topology import local_topology
from hvdnb.toolchain.environment import installed_horovod, installed_tensorflow
from hvdnb.toolchain.horovod.cuda import find_cuda
from hvdnb.tools.doctor.facts import Failure, HostFacts, LauncherFacts, SoftwareFacts
from hvdnb.tools.doctor.gather import machine
from hvdnb.tools.doctor.gather.software import loaded_software, probed_software
from hvdnb.tools.doctor.gather.storage import default_data, describe_storage


def local_host(data: Sequence[str], framework: str = "tensorflow") -> HostFacts:
    try:
        mpi = toolchain.find_mpi()
    except (HvdnbError, OSError) as error:
        return _host(probed_software({}, framework=framework), Failure("error", str(error)), data)
    library = os.path.realpath(mpi.library)
    launcher = LauncherFacts(
        mpi.mpiexec, mpi.flavour, mpi.version, library, _mpi_linked_to_horovod()
    )
    # Workers point mpi4py at the launcher's library, so the probe does too.
    software = probed_software({"MPI4PY_LIBMPI": mpi.library}, framework=framework)
    return _host(software, launcher, data)


def worker_host(data: Sequence[str], framework: str) -> HostFacts:
    return _host(loaded_software(framework), None, data)


def _host(
    software: SoftwareFacts, launcher: LauncherFacts | Failure | None, data: Sequence[str]
) -> HostFacts:
    horovod = installed_horovod()
    cuda_of_build = (horovod and horovod.build.get("cuda")) or {}
    gpus = len(local_topology().gpus)
    return HostFacts(
        name=socket.gethostname(),
        software=software,
        launcher=launcher,
        has_avx=machine.has_avx(),
        gpus=gpus,
        nccl_of_build=cuda_of_build.get("nccl_version"),
        can_build_nccl=gpus > 0 and _can_build_nccl(),
        nccl_wheels=_nccl_wheels(),
        ports=machine.fabric_ports(),
        open_files=machine.limit(resource.RLIMIT_NOFILE),
        locked_memory=machine.limit(resource.RLIMIT_MEMLOCK),
        storage=[describe_storage(path) for path in data or default_data()],
        has_amd_gpus=gpus > 0 and local_topology().gpu_mask != NVIDIA_MASK,
    )


def _can_build_nccl() -> bool:
    with suppress(SetupError):
        return find_cuda(installed_tensorflow().cuda_major()) is not None
    return False


def _nccl_wheels() -> tuple[str, ...]:
    found = metadata.distributions()
    return tuple(sorted({d.name for d in found if (d.name or "").startswith("nvidia-nccl-cu")}))


def _mpi_linked_to_horovod() -> str | None:
    horovod = installed_horovod()
    if horovod and horovod.extension:
        with suppress(OSError, subprocess.TimeoutExpired):
            listing = subprocess.run(
                ["ldd", horovod.extension], capture_output=True, errors="replace", timeout=30
            ).stdout
            if linked := re.search(r"libmpi(?:ch)?\.so\S* => (/.*) \(0x", listing):
                return os.path.realpath(linked[1])
    return None
