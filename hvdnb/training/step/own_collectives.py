"""Names the collectives in a model's own code by their order in the step.

Horovod matches tensors by name, and names them after their layers. Keras numbers those otherwise
on a rank that has built or loaded one more model, and the ranks would then wait for ever.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from horovod.tensorflow import mpi_ops

from hvdnb.internals.horovod import HOROVOD
from hvdnb.training.step.tracing import current_step

_OPERATIONS = ("allreduce", "allgather", "broadcast", "alltoall", "reducescatter")


def _named_by_order(operation: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        step, name = current_step(), options.get("name") or ""
        if step is None or tf.executing_eagerly() or name.startswith("hvdnb"):
            return operation(*args, **options)
        if not name or name.startswith("Horovod"):  # The user has given none.
            ranks = options.get("process_set_id", 0)
            step.own_collectives[ranks] += 1
            options["name"] = f"own_{ranks}_{step.own_collectives[ranks]}"
        with tf.compat.v1.get_default_graph().name_scope(None):
            return operation(*args, **options)

    return tf.autograph.experimental.do_not_convert(call)


def install() -> None:
    for name in (f"horovod_{kind}{each}" for kind in ("", "grouped_") for each in _OPERATIONS):
        if operation := getattr(mpi_ops.MPI_LIB, name, None):
            HOROVOD.patch(mpi_ops.MPI_LIB, name, _named_by_order(operation))
