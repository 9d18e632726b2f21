"""Shows, before the first cell, that each rank has its own GPU and that NCCL's sums are right."""

import ctypes
import os
import socket
import threading
import uuid
from typing import Any, NamedTuple

import numpy as np
from horovod.tensorflow import mpi_ops

from hvdnb.config.values import name_ranks
from hvdnb.errors import SetupError
from hvdnb.protocol.rank_files import RankFiles
from hvdnb.worker.backend import RankSetup
from hvdnb.worker.context import worker

_SECONDS = 120
_NCCL_REMEDY = (
    "Start with --env NCCL_DEBUG=INFO to see NCCL's log. If the GPUs cannot reach each other, "
    "try --env NCCL_P2P_DISABLE=1; between hosts, --interface or --env NCCL_IB_DISABLE=1."
)
_WAY_OUT = "After `hvdnb setup --cpu`, the GPUs still compute, and MPI carries the gradients."


class _Card(NamedTuple):
    host: str
    uuid: str
    complaint: str | None


def check(setup: RankSetup, device: int) -> None:
    """Raises the same error on all ranks."""
    library, world = mpi_ops._basics.MPI_LIB_CTYPES, setup.world
    cards = world.allgather(_open(library, device, setup.placement.gpu or ""))
    _refuse([card.complaint for card in cards], "Or start with --gpus none.")
    for card in cards:
        sharers = [rank for rank, other in enumerate(cards) if other == card]
        if len(sharers) > 1:
            raise SetupError(
                f"{name_ranks(sharers).capitalize()} have the same GPU, {card.uuid} on "
                f"{card.host}. Give each its own, or share it with --per-gpu {len(sharers)}."
            )
    deadline = threading.Timer(_SECONDS, _give_up)
    deadline.start()
    try:
        # One tensor makes NCCL connect, several need the fusion buffer, and a factor a kernel.
        for tensors, factor in ((1, 1.0), (3, 1.0), (3, 0.5)):
            complaint = _try_sum(library, device, world, tensors, factor)
            _refuse(world.allgather(complaint), _WAY_OUT)
    finally:
        deadline.cancel()


def _give_up() -> None:
    """Nothing else frees a rank while NCCL connects."""
    text = f"The GPU check failed: NCCL has not answered in {_SECONDS} s. {_NCCL_REMEDY} {_WAY_OUT}"
    os.write(2, f"{text}\n".encode())
    RankFiles(worker().folder, worker().rank).crash.write_text(text)
    os._exit(1)


def _refuse(complaints: list[str | None], way_out: str) -> None:
    if first := next(filter(None, complaints), None):
        ranks = [rank for rank, complaint in enumerate(complaints) if complaint]
        raise SetupError(f"The GPU check failed on {name_ranks(ranks)}: {first} {way_out}")


def _open(library: Any, device: int, planned: str) -> _Card:
    identity, versions = ctypes.create_string_buffer(16), (ctypes.c_int * 2)()
    library.horovod_hvdnb_open_gpu.restype = ctypes.c_char_p
    error = library.horovod_hvdnb_open_gpu(device, identity, versions)
    found, complaint = f"GPU-{uuid.UUID(bytes=identity.raw)}", None
    driver, runtime = (version // 1000 for version in versions)
    if error and 0 < driver < runtime:
        complaint = (
            f"the driver is for CUDA {driver}, and Horovod was built with CUDA {runtime}. "
            "Install the extra hvdnb[gpu] and run `hvdnb setup --gpu`, or update the driver."
        )
    elif error:
        complaint = f"{error.decode()}. See with nvidia-smi whether the GPU is full or reserved."
    elif planned.startswith("GPU-") and not found.startswith(planned.partition(",")[0]):
        complaint = f"it has {found} instead of {planned}. Check what sets CUDA_VISIBLE_DEVICES."
    return _Card(socket.gethostname(), found, complaint)


def _try_sum(library: Any, device: int, world: Any, tensors: int, factor: float) -> str | None:
    pattern = (np.arange(tensors * 1001, dtype=np.float32) % 7 + 1).reshape(tensors, -1)
    values = pattern * (world.rank + 1)
    library.horovod_hvdnb_sum_rows.restype = ctypes.c_char_p
    error = library.horovod_hvdnb_sum_rows(
        device, ctypes.c_void_p(values.ctypes.data), *values.shape, ctypes.c_double(factor)
    )
    if error:
        return f"a trial sum did not succeed ({error.decode().rstrip('.')}). {_NCCL_REMEDY}"
    expected = pattern * (world.size * (world.size + 1) / 2 * factor)
    wrong = ~np.isclose(values, expected)
    if wrong.any():
        return (
            f"a trial sum gave {values[wrong][0]:g} instead of {expected[wrong][0]:g}, so "
            f"gradients would be wrong. {_NCCL_REMEDY}"
        )
    return None
