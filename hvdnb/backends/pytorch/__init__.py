"""The back end for PyTorch, whose process groups run over MPI, or over NCCL on GPUs."""

from hvdnb.backends.pytorch import torch_setup
from hvdnb.worker.backend import Backend, RankSetup


def load(setup: RankSetup) -> Backend:
    notes = torch_setup.load_torch(setup)
    # Only now, since torch reads its settings as it is imported.
    if setup.spec.uses_horovod:
        torch_setup.find_horovod()
        from hvdnb.backends.pytorch.with_horovod import HorovodTorchBackend

        backend: Backend = HorovodTorchBackend(setup)
    else:
        from hvdnb.backends.pytorch.activity import TorchActivity
        from hvdnb.backends.pytorch.backend import TorchBackend
        from hvdnb.backends.pytorch.steps import Steps

        backend = TorchBackend(setup, TorchActivity(), Steps())
    backend.notes[:0] = notes
    return backend
