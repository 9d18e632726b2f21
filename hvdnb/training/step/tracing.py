"""What the code beneath a distributed training step needs to know about that step."""

import dis
import functools
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

from hvdnb.internals.library import Library

# TensorFlow's and AutoGraph's functions that run code repeatedly.
_LOOPS = ("while_loop", "while_stmt", "pfor")


def _callers() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]


@dataclass
class Step:
    """One training, test or prediction step of `model`, while it runs or is traced."""

    # This rank's part of the rows in the global batch; None if all ranks count alike.
    share: Any = None
    # For optimizers that have no reducer of their own.
    reducer: Any = None
    # If a list, optimizers put their arguments here instead of updating.
    deferred: list[Any] | None = None
    # Whether the loss may carry this rank's weight, which spares a pass over the gradients.
    may_weigh_loss: bool = False
    is_weighted: bool = False
    collectives: int = 0
    # Those of the user's code, by process set.
    own_collectives: Counter[int] = field(default_factory=Counter)
    draws: int = 0
    model: Any = None
    # Whether every rank takes this step, so that a loss may ask them for its divisor.
    is_on_all_ranks: bool = True
    # If set, it combines gradients as they leave a tape. They are kept here, by variable.
    tape_reducer: Any = None
    combined: dict[int, Any] = field(default_factory=dict)
    callers: list[FrameType] = field(default_factory=_callers)

    def inner_frames(self) -> list[FrameType]:
        """Those between the step's start and the caller of this."""
        return [frame for frame in _callers() if frame not in self.callers]

    def is_inside_a_loop(self) -> bool:
        """Code in a loop may run once for each row, and so more often on one rank than another."""
        return any(
            frame.f_code.co_name in _LOOPS
            or any(frame.f_lasti in loop for loop in _for_loops(frame.f_code))
            for frame in self.inner_frames()
            if frame.f_code.co_filename != __file__
        )


@functools.lru_cache(maxsize=256)
def _for_loops(code: CodeType) -> list[range]:
    starts = (each for each in dis.get_instructions(code) if each.opname == "FOR_ITER")
    return [range(start.offset, start.argval) for start in starts]


@dataclass
class Trial:
    """A run of a few eager steps for `hvdnb.verify`."""

    # Whether this rank acts as one process, and talks to no other.
    is_alone: bool
    # Whether random draws and batch statistics are replaced by what is the same for any batch.
    is_neutral: bool
    # Called with each optimizer before it is used, and with the gradients that it applies.
    on_optimizer: Callable[[Any], None]
    on_gradients: Callable[[list[Any], list[Any]], None]


_local = threading.local()


def current_step() -> Step | None:
    return getattr(_local, "step", None)


@contextmanager
def within(step: Step | None) -> Iterator[None]:
    previous, _local.step = current_step(), step
    try:
        yield
    finally:
        _local.step = previous


def current_trial() -> Trial | None:
    return getattr(_local, "trial", None)


@contextmanager
def during(trial: Trial) -> Iterator[None]:
    _local.trial = trial
    try:
        yield
    finally:
        _local.trial = None


def ranks_in_step() -> int:
    trial = current_trial()
    return 1 if trial and trial.is_alone else hvd.size()


def current_share() -> Any:
    step = current_step()
    return step.share if step else None


def collective(function: Any, tensors: Any, **options: Any) -> Any:
    """Calls a Horovod collective under a name that is the same on all ranks.

    Horovod matches tensors by name, and by default names them after their layers and graphs,
    which differ once a rank has built another model or traced another batch shape.
    """
    if step := current_step():
        step.collectives += 1
        options |= {"name": f"hvdnb_{step.collectives}", "ignore_name_scope": True}
    else:
        options |= {"name": "hvdnb"}
    eager = tf.executing_eagerly()
    with nullcontext() if eager else tf.compat.v1.get_default_graph().name_scope(None):
        return function(tensors, **options)


def on_the_wire(tensor: Any) -> Any:
    """Horovod has no bfloat16."""
    return tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor


def sum_over_ranks(tensor: Any) -> Any:
    return collective(hvd.allreduce, tensor, op=hvd.Sum)


def replace_method(library: Library, cls: Any, name: str, hook: Callable[[Any], Any]) -> None:
    """`hook` makes the new method from the old one. It is traced as it is, without AutoGraph."""
    original = library.original(cls, name)
    hooked = functools.wraps(original)(hook(original))
    library.patch(cls, name, tf.autograph.experimental.do_not_convert(hooked))
