"""Imports torch with this rank's threads and device, and with the variables of `torchrun`."""

import os
import sys
from importlib.util import find_spec

from hvdnb.errors import SetupError
from hvdnb.internals.torch import TORCH
from hvdnb.placement.gpus import device_index
from hvdnb.worker.backend import RankSetup

# Of a card that workers share. The rest is for each one's CUDA context.
_SHARED_MEMORY = 0.8


def load_torch(setup: RankSetup) -> list[str]:
    """Returns notes for the user."""
    if not find_spec("torch"):
        raise SetupError(f"{sys.executable} has no PyTorch. Install the extra hvdnb[torch].")
    _set_variables(setup)
    if not setup.placement.gpu:
        os.environ[setup.gpu_mask] = ""  # CUDA may find GPUs that were not shared out.

    import torch

    TORCH.check()
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))
    if setup.spec.inter_threads:
        torch.set_num_interop_threads(setup.spec.inter_threads)
    return _choose_device(setup) if setup.placement.gpu else []


def find_horovod() -> None:
    """Puts it on the path, in front of the one for TensorFlow."""
    import torch

    from hvdnb.toolchain.torch_binding import find_torch_binding

    if torch.cuda.is_initialized():
        raise SetupError(
            "horovod.torch is built for CPUs. Add --gpus none, or leave out --strategy horovod."
        )
    if not (folder := find_torch_binding()):
        raise SetupError(
            f"This host has no horovod.torch. Run `{sys.executable} -m hvdnb setup --framework "
            "torch` there."
        )
    sys.path.insert(0, str(folder))


def _set_variables(setup: RankSetup) -> None:
    hosts = setup.world.allgather(setup.placement.host)
    nodes = list(dict.fromkeys(hosts))
    os.environ.update(
        LOCAL_WORLD_SIZE=str(hosts.count(setup.placement.host)),
        GROUP_RANK=str(nodes.index(setup.placement.host)),
        GROUP_WORLD_SIZE=str(len(nodes)),
        ROLE_RANK=str(setup.world.rank),
        ROLE_WORLD_SIZE=str(setup.world.size),
        # Libraries then know that the ranks exist, and start none of their own.
        TORCHELASTIC_RUN_ID="hvdnb",
        TORCHELASTIC_RESTART_COUNT="0",
    )


def _choose_device(setup: RankSetup) -> list[str]:
    import torch

    own = (setup.placement.gpu or "").split(",")[0]
    index = device_index(own, setup.gpu_mask, setup.world.rank)
    if index >= torch.cuda.device_count():
        return [
            "PyTorch does not see the GPUs, so the workers compute on CPUs. "
            "Install a build of torch for them, or start with --gpus none."
        ]
    torch.cuda.set_device(index)
    if (sharers := setup.spec.workers_per_gpu) > 1:
        torch.cuda.set_per_process_memory_fraction(_SHARED_MEMORY / sharers)
    return []
