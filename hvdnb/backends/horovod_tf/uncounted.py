"""Collectives without a queue to count: TensorFlow's own, and those of another's Horovod build.

All that can be seen of them is that the main thread is inside one, or inside a graph with one.
"""

import traceback

from horovod.tensorflow import mpi_ops
from tensorflow.python.eager import context

from hvdnb.backends.horovod_core.activity import HorovodActivity
from hvdnb.worker import stacks

_STRATEGY_FILE = "cross_device_ops.py"
_ABORTED = 10  # TensorFlow's status code


class TensorFlowActivity(HorovodActivity):
    """Horovod's counters, and a look at the main thread for what they miss."""

    def __init__(self, has_strategy: bool) -> None:
        super().__init__(mpi_ops)
        self._uncounted = ["collective"] if has_strategy else []
        if not self.is_complete:
            self._uncounted.append("horovod")

    def may_be_waiting(self) -> bool:
        return any(map(in_collective, self._uncounted))


def in_collective(kind: str) -> bool:
    """`kind` starts the operations' names: "horovod", or "collective" for tf.distribute's."""
    frames = stacks.main_frames()
    if kind == "collective" and any(f.f_code.co_filename.endswith(_STRATEGY_FILE) for f in frames):
        return True
    innermost = frames[0]
    if innermost.f_code.co_name != "quick_execute":
        return innermost.f_code.co_name.startswith(f"{kind}_")
    with stacks.no_garbage_collection():
        name = str(innermost.f_locals.get("op_name"))
        functions = [f.f_locals["self"] for f in frames[:4] if f.f_code.co_name == "call_flat"]
    operations = {name}.union(*map(_operations, functions))
    return any(operation.lower().startswith(kind) for operation in operations)


def _operations(function: object) -> set[str]:
    definition = getattr(function, "cached_definition", None)
    operations = {node.op for node in definition.node_def} if definition else set()
    return operations.union(*map(_operations, getattr(function, "children", ())))


def left_strategy_collective(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    is_interrupt = isinstance(error, KeyboardInterrupt)
    return is_interrupt and any(frame.filename.endswith(_STRATEGY_FILE) for frame in frames)


def abort_strategy() -> None:
    """Frees the waiting rank for good. Left pending, its tensor would join the next reduction."""
    context.context().abort_collective_ops(
        _ABORTED,
        "hvdnb broke off a collective of tf.distribute, which cannot recover from that. "
        "Pull what you need, and use %hvd restart for a new strategy.",
    )
