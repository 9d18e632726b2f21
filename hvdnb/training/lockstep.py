"""Keeps the ranks of a fit on the same step, at the same rate, and stops them together."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf

from hvdnb.config.batch_mode import is_batch_job
from hvdnb.errors import UsageError
from hvdnb.training import process_sets
from hvdnb.training.process_sets import EVERYONE
from hvdnb.worker.context import note, worker


class Point(IntEnum):
    """The places in a fit at which the ranks agree."""

    NEXT_TEST_BATCH = -1
    NEXT_BATCH = 0
    STEP_BEGIN = 1
    STEP_END = 2
    EPOCH_END = 3
    FIT_END = 4


class Vote(NamedTuple):
    """What one rank brings to an agreement."""

    point: float
    stop: float
    interrupt: float
    rate: float
    rows: float
    save: float


class Agreed(NamedTuple):
    """What all ranks do next."""

    interrupt: bool
    rows: list[int]
    save: bool


def _overrides(callbacks: Sequence[Any], *hooks: str) -> bool:
    return any(
        getattr(getattr(callback, hook), "__func__", None)
        is not getattr(keras.callbacks.Callback, hook)
        for callback in callbacks
        for hook in hooks
    )


def step_hooks(callbacks: Sequence[Any]) -> tuple[bool, bool]:
    """Whether any callback acts before a step, and whether any does after it."""
    return (
        _overrides(callbacks, "on_train_batch_begin", "on_batch_begin"),
        _overrides(callbacks, "on_train_batch_end", "on_batch_end"),
    )


class Lockstep:
    """Keeps the ranks of one fit at the same step."""

    def __init__(self, model: Any, callbacks: Sequence[Any], process_set: Any = EVERYONE) -> None:
        self._model = model
        self._process_set = process_set
        self._supervisor = worker().supervisor
        self._rate = -1.0
        own = step_hooks(callbacks)
        begin, end = map(any, zip(*process_sets.gather(own, process_set), strict=True))
        # Only a callback can change the rate within an epoch, and reading it takes time.
        self.hooks_step_begin, self._hooks_steps = begin, begin or end

    def describe(self, activity: str) -> None:
        self._supervisor.job.activity = activity

    def agree(self, point: Point, step: int, rows: int = 0, save: bool = False) -> Agreed:
        """Afterwards `stop_training` and the learning rate are the same on all ranks."""
        model = self._model
        reads_rate = self._hooks_steps or step == 0 or point >= Point.EPOCH_END
        own = Vote(
            point=point,
            stop=bool(model.stop_training),
            interrupt=self._supervisor.job.interrupts,
            rate=self._read_rate() if reads_rate else self._rate,
            rows=rows,
            save=save,
        )
        votes = [Vote(*row) for row in self._exchange(own)]
        if any(vote.point != point for vote in votes):
            self._refuse(votes)
        if any(vote.stop for vote in votes):
            model.stop_training = True
        self._share_rate([vote.rate for vote in votes])
        interrupt = any(vote.interrupt for vote in votes)
        return Agreed(interrupt, [int(vote.rows) for vote in votes], bool(votes[0].save))

    def _exchange(self, vote: Vote) -> list[list[float]]:
        if self._process_set.process_set_id == 0:
            return self._supervisor.agreement.exchange(vote)
        with tf.device("CPU:0"):
            table = hvd.allgather(np.array([vote], np.float64), process_set=self._process_set)
        return table.numpy().tolist()

    def _refuse(self, votes: list[Vote]) -> None:
        ranks = self._process_set.ranks
        done = [
            rank for rank, vote in zip(ranks, votes, strict=True) if vote.point >= Point.EPOCH_END
        ]
        raise UsageError(
            f"The ranks are out of step: {done} have finished an epoch or the fit, and the others "
            "have not. Give all ranks the same number of batches and epochs, or use hvdnb.fit."
        )

    def _read_rate(self) -> float:
        rate: Any = getattr(self._model.optimizer, "learning_rate", None)
        return float(rate.numpy()) if hasattr(rate, "assign") else -1.0

    def _share_rate(self, rates: list[float]) -> None:
        if len(set(rates)) > 1 and min(rates) >= 0:
            changer = next(i for i, rate in enumerate(rates) if rate != self._rate)
            self._model.optimizer.learning_rate.assign(rates[changer])
            note(
                f"rank {self._process_set.ranks[changer]} changed the learning rate differently "
                "from the others; all ranks follow it."
            )
            self._rate = rates[changer]
        else:
            self._rate = rates[0]


class StoppedInStep(KeyboardInterrupt):
    """An interrupt that all ranks raise at the same place, so that they can still save."""


def next_test_step(rows: int | None, stop: bool) -> list[int] | None:
    """Every rank's rows, or None once all have run out or one wants to stop."""
    supervisor = worker().supervisor
    # A batch job has time to finish the epoch.
    interrupt = supervisor.job.interrupts and not is_batch_job()
    own = Vote(Point.NEXT_TEST_BATCH, stop, interrupt, 0, -1 if rows is None else rows, 0)
    votes = [Vote(*row) for row in supervisor.agreement.exchange(own)]
    if any(vote.point != own.point for vote in votes):
        raise UsageError(
            "The ranks are out of step: only some of them evaluate. Call hvdnb.evaluate on every "
            "rank, and give all the same validation_data and validation_freq."
        )
    if any(vote.interrupt for vote in votes):
        raise StoppedInStep
    if any(vote.stop for vote in votes) or all(vote.rows < 0 for vote in votes):
        return None
    return [max(0, int(vote.rows)) for vote in votes]
