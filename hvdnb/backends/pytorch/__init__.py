"""The back end for PyTorch, whose process groups run over MPI, or over NCCL on GPUs."""

from hvdnb.backends.pytorch import torch_setup
from hvdnb.worker.backend import Backend, RankSetup


def load(setup: RankSetup) -> Backend:
    notes = torch_setup.load_torch(setup)
    # Only now, since torch reads its settings as it is imported.
    from hvdnb.backends.pytorch.backend import TorchBackend

    backend = TorchBackend(setup)
    backend.notes[:0] = notes
    return backend
