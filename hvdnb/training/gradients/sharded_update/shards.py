"""When a model's optimizers are split among the ranks, and when they are whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hvdnb.errors import UsageError
from hvdnb.training.gradients.optimizers import IS_KERAS_2, optimizers_of, reducer_of
from hvdnb.training.gradients.sharded_update.optimizer import (
    ELEMENT_WISE,
    ShardedOptimizer,
    is_element_wise,
)
from hvdnb.worker import allocator, exchange
from hvdnb.worker.context import worker

_LEAVE_OUT = "Leave out shard_optimizer=True."


def _inner_optimizers(model: Any) -> list[Any]:
    return [getattr(each, "inner_optimizer", each) for each in optimizers_of(model)]


def check_can_shard(model: Any) -> None:
    if IS_KERAS_2:
        raise UsageError(f"A sharded optimizer needs Keras 3. {_LEAVE_OUT}")
    for reducer in filter(None, map(reducer_of, optimizers_of(model))):
        if reducer.local_variables:
            raise UsageError(f"Weights that are a rank's own cannot be sharded. {_LEAVE_OUT}")
    for optimizer in _inner_optimizers(model):
        if not is_element_wise(optimizer):
            raise UsageError(
                f"{type(optimizer).__name__} may need a whole weight to update a part of it. "
                f"{_LEAVE_OUT} It works with Keras's {', '.join(ELEMENT_WISE)}."
            )


class Shards:
    """Of one fit. All ranks call each method. Until `split`, they do nothing."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._optimizers: list[ShardedOptimizer] = []
        self.is_split = False

    def split(self) -> None:
        self._optimizers = list(map(ShardedOptimizer, _inner_optimizers(self._model)))
        # If the fit breaks off, the end of the job makes the state whole. That takes every rank.
        worker().split_state = self
        exchange.gather(None)
        self.is_split = True
        for optimizer in self._optimizers:
            optimizer.attach()
        allocator.release()

    def join(self) -> None:
        if not (self._optimizers and any(exchange.gather(self.is_split))):
            return
        self._gather(keeps_whole=True)
        for optimizer in self._optimizers:
            optimizer.detach()
        self.is_split = False

    def start_afresh(self) -> str:
        for optimizer in self._optimizers:
            optimizer.start_afresh()
        self.is_split = False
        return (
            f"LOST: the state of the optimizer of {self._model.name!r}, which was split among the "
            "ranks (shard_optimizer=True). It starts afresh, at step 0."
        )

    @contextmanager
    def whole(self, is_wanted_here: bool = True) -> Iterator[None]:
        """Inside the block, the ranks that want it hold all the state."""
        if not (self.is_split and any(exchange.gather(is_wanted_here))):
            yield
            return
        self._gather(is_wanted_here)
        yield
        for optimizer in self._optimizers:
            optimizer.split()
        allocator.release()

    def _gather(self, keeps_whole: bool) -> None:
        for optimizer in self._optimizers:
            is_built_alike = exchange.is_alike(len(optimizer.slots))
            for slot in optimizer.slots:
                if is_built_alike:
                    slot.join(keeps_whole)
                else:  # A rank failed before its first update, and so no rank has made one.
                    slot.reset()
