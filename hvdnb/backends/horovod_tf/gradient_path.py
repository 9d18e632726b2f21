"""Chooses, at the start, whether GPU workers' collectives use NCCL or the hosts' memory."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from horovod.tensorflow import mpi_ops

from hvdnb.backends.horovod_tf import gpu_check
from hvdnb.internals.horovod import HOROVOD
from hvdnb.placement.gpus import NVIDIA_MASK
from hvdnb.worker.backend import RankSetup

_THROUGH_HOST = "Gradients go through the host's memory, with MPI"
_BY_NCCL = "Gradients go from GPU to GPU, with NCCL"


def choose(setup: RankSetup, can_check: bool) -> list[str]:
    """All ranks call this while Horovod is up. Returns the lines for the status."""
    world, device = setup.world, _own_device(setup)
    has_gpus = world.allgather(device is not None)
    if not any(has_gpus):
        return []
    if not mpi_ops.nccl_built():
        return [_without_nccl(setup)] if world.size > 1 else []
    if reason := _why_nccl_cannot_work(setup, all(has_gpus)):
        _put_collectives_on_cpu()
        return [f"{_THROUGH_HOST}, since {reason}."]
    if not can_check:
        return [f"{_BY_NCCL}. hvdnb has not built this Horovod; `hvdnb doctor --gpu` checks it."]
    assert device is not None
    gpu_check.check(setup, device)
    return [f"{_BY_NCCL}. A trial sum was right on every rank."]


def _own_device(setup: RankSetup) -> int | None:
    """CUDA's number for it."""
    if not setup.placement.gpu:
        return None
    visible = tf.config.get_visible_devices("GPU")
    return tf.config.list_physical_devices("GPU").index(visible[0]) if visible else None


def _without_nccl(setup: RankSetup) -> str:
    if setup.spec.workers_per_gpu > 1:
        return f"{_THROUGH_HOST}, since the workers share GPUs."
    remedy = "Install the extra hvdnb[gpu], and run `hvdnb setup --gpu`."
    if setup.gpu_mask != NVIDIA_MASK:
        remedy = "For AMD's GPUs, use a site's own Horovod, built with RCCL."
    return (
        f"{_THROUGH_HOST}, since this Horovod has no NCCL. Results are the same, but every step "
        f"copies all gradients off the GPU and back, which slows large models down. {remedy}"
    )


def _why_nccl_cannot_work(setup: RankSetup, all_have_gpus: bool) -> str | None:
    is_instance = (setup.placement.gpu or "").startswith("MIG-")
    if any(setup.world.allgather(is_instance)):
        return "NCCL does not connect MIG instances"
    if setup.spec.workers_per_gpu > 1:
        return "the workers share GPUs"
    return None if all_have_gpus else "some workers compute on CPUs"


def _put_collectives_on_cpu() -> None:
    def on_cpu(operation: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            with tf.device("CPU:0"):
                return operation(*args, **options)

        return tf.autograph.experimental.do_not_convert(call)

    for name in HOROVOD.patches["horovod.tensorflow.mpi_ops.MPI_LIB"].split():
        if operation := getattr(mpi_ops.MPI_LIB, name, None):
            HOROVOD.patch(mpi_ops.MPI_LIB, name, on_cpu(operation))
