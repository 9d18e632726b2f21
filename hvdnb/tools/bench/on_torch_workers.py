"""The measurements with PyTorch, run on every rank."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from hvdnb.errors import UsageError
from hvdnb.tools.bench import timing, torch_models
from hvdnb.tools.bench.workload import Speed, Transfer, Workload
from hvdnb.worker.context import worker

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Bench:
    """Measures one model on this rank."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        try:
            self._model = torch_models.build(workload).to(_DEVICE)
        except RuntimeError:
            raise UsageError(workload.too_small()) from None
        torch.manual_seed(worker().rank)
        self._batch = torch_models.random_batch(workload, workload.batch_size, _DEVICE)

    def training(self) -> Speed:
        model = DistributedDataParallel(self._model.train())
        return self._speed(torch_models.training_step(model, *self._batch))

    def inference(self) -> Speed:
        """Each worker is one stream, and does not talk to the others."""
        model = self._model.eval()
        with torch.inference_mode():
            return self._speed(lambda: model(self._batch[0]))

    def _speed(self, step: Callable[[], object]) -> Speed:
        def run(steps: int) -> float:
            began = time.perf_counter()
            for _ in range(steps):
                step()
            _wait_for_gpu()
            return time.perf_counter() - began

        return timing.speed(self._workload, run)


def allreduce() -> list[Transfer]:
    return timing.transfers(lambda length: torch.zeros(length, device=_DEVICE), _sum)


def _sum(tensor: Any) -> None:
    torch.distributed.all_reduce(tensor)
    _wait_for_gpu()


def _wait_for_gpu() -> None:
    if _DEVICE == "cuda":
        torch.cuda.synchronize()
