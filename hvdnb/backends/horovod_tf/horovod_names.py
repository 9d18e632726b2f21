"""Puts hvdnb's Keras support under Horovod's names, so that tutorials' code runs unchanged."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import horovod.keras
import horovod.tensorflow
import horovod.tensorflow.keras
import tensorflow as tf

from hvdnb.internals.horovod import HOROVOD
from hvdnb.training.gradients import optimizers
from hvdnb.training.keras import callbacks, methods, saving
from hvdnb.training.model_state import replicas
from hvdnb.training.step import batch_statistics, own_collectives

_CALLBACKS = (
    "BroadcastGlobalVariablesCallback",
    "MetricAverageCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "BestModelCheckpoint",
)
_REPLACEMENTS = {
    "DistributedOptimizer": optimizers.DistributedOptimizer,
    "PartialDistributedOptimizer": optimizers.PartialDistributedOptimizer,
    "DistributedGradientTape": optimizers.DistributedGradientTape,
    "PartialDistributedGradientTape": optimizers.DistributedGradientTape,
    "load_model": optimizers.load_model,
    "broadcast_variables": replicas.broadcast_variables,
    "SyncBatchNormalization": batch_statistics.SyncBatchNormalization,
}


def _on_values(name: str, value: Any, /, *args: Any, **options: Any) -> Any:
    """The Keras modules' collectives take and return plain values.

    Their arguments are in another order than horovod.tensorflow's, whose further options, such
    as `process_set`, they pass on.
    """
    collective = getattr(horovod.tensorflow, name)
    return collective(tf.convert_to_tensor(value), *args, **options).numpy()


def _allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = horovod.tensorflow.Compression.none,
    **options: Any,
) -> Any:
    """The average over the ranks, or with `average=False` the sum."""
    if isinstance(name, int):  # horovod.tensorflow has `average` in this place.
        name, average = None, bool(name)
    options.update(prescale_factor=prescale_factor, postscale_factor=postscale_factor)
    return _on_values(
        "allreduce", value, name=name, average=average, op=op, compression=compression, **options
    )


def _allgather(value: Any, name: str | None = None, *args: Any, **options: Any) -> Any:
    """The ranks' values, joined along axis 0."""
    return _on_values("allgather", value, name, *args, **options)


def _broadcast(
    value: Any, root_rank: int, name: str | None = None, *args: Any, **options: Any
) -> Any:
    """The value of `root_rank`."""
    return _on_values("broadcast", value, root_rank, name, *args, **options)


def _reducescatter(
    value: Any, name: str | None = None, op: int = horovod.tensorflow.Average, **options: Any
) -> Any:
    """This rank's part, along axis 0, of the values reduced over the ranks."""
    return _on_values("reducescatter", value, name=name or None, op=op, **options)


def _also_on_numbers(allreduce: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(allreduce)
    def call(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        is_sparse = isinstance(tensor, tf.IndexedSlices)
        return allreduce(tensor if is_sparse else tf.convert_to_tensor(tensor), *args, **kwargs)

    return call


def install() -> ModuleType:
    """Returns the `hvd` of a cell: horovod.tensorflow, with the Keras names added."""
    hvd = horovod.tensorflow
    optimizers.install()
    batch_statistics.install()
    methods.install()
    own_collectives.install()
    saving.install()
    _put(hvd, callbacks=horovod.keras.callbacks, **_REPLACEMENTS)
    HOROVOD.patch(hvd, "allreduce", _also_on_numbers(hvd.allreduce))
    for module in (horovod.keras, horovod.tensorflow.keras):
        _put(module, **_REPLACEMENTS)
        _put(
            module,
            allreduce=_allreduce,
            allgather=_allgather,
            broadcast=_broadcast,
            reducescatter=_reducescatter,
        )
        _put(module.callbacks, **{name: getattr(callbacks, name) for name in _CALLBACKS})
    return hvd


def _put(module: ModuleType, **replacements: Any) -> None:
    """Each of Horovod's modules has only some of these names, and gets all."""
    for name, replacement in replacements.items():
        HOROVOD.patch(module, name, replacement, may_be_new=True)
