"""Horovod's Keras callbacks, for Keras 3 and Keras 2. Names and arguments are Horovod's."""

from collections.abc import Callable
from numbers import Number
from typing import Any

import horovod.tensorflow as hvd
import keras
import numpy as np

from hvdnb.errors import UsageError
from hvdnb.training import process_sets
from hvdnb.training.gradients.optimizers import reducer_of
from hvdnb.training.model_state import replicas
from hvdnb.training.process_sets import EVERYONE

Logs = dict[str, Any] | None


def process_set_of(model: Any) -> Any:
    reducer = reducer_of(getattr(model, "optimizer", None))
    return reducer.process_set if reducer else EVERYONE


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Starts every fit from `root_rank`'s weights and optimizer state."""

    def __init__(self, root_rank: int = 0, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        is_list = isinstance(local_variables, list | tuple)
        self._local = list(local_variables) if is_list else [local_variables]
        self._weights_sent: int | None = None

    def register_local_var(self, variable: Any) -> None:
        self._local.append(variable)

    def on_train_begin(self, logs: Logs = None) -> None:
        self._broadcast()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._weights_sent is not None:
            # A model without an Input has weights only after its first step.
            if self._weights_sent != len(replicas.weights_of(self.model)):
                self._broadcast()
            self._weights_sent = None

    def _broadcast(self) -> None:
        process_set = process_set_of(self.model)
        if process_set.included():
            root = self.root_rank if self.root_rank in process_set.ranks else process_set.ranks[0]
            replicas.broadcast_model(self.model, root, process_set, self._local)
            replicas.spread_seeds(self.model, process_set)
            self._weights_sent = len(replicas.weights_of(self.model))


def average_logs(everyone: list[dict[str, Any]], own: dict[str, Any]) -> dict[str, Any]:
    """Each of this rank's numeric entries, averaged over the ranks that have it."""
    averages = {}
    for name, value in own.items():
        values = [logs[name] for logs in everyone if name in logs]
        if isinstance(value, Number | np.ndarray) and not all(np.all(v == value) for v in values):
            mean = np.mean(values, axis=0)
            averages[name] = mean if mean.ndim else float(mean)
    return own | averages


class MetricAverageCallback(keras.callbacks.Callback):
    """Averages each epoch's logs over the ranks, for the callbacks after it."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        process_set = process_set_of(self.model)
        if logs is not None and process_set.included():
            numbers = {k: v for k, v in logs.items() if isinstance(v, Number | np.ndarray)}
            logs.update(average_logs(process_sets.gather(numbers, process_set), numbers))


def settable_rate(model: Any) -> float:
    if not hasattr(model.optimizer.learning_rate, "assign"):
        raise UsageError(
            "The optimizer follows its own LearningRateSchedule. Give it a plain number, "
            "or put the warm-up into that schedule."
        )
    return float(model.optimizer.learning_rate.numpy())


class LearningRateScheduleCallback(keras.callbacks.Callback):
    """Sets the rate to `initial_lr * multiplier(epoch)` from `start_epoch` to `end_epoch`.

    A number as `multiplier` is applied once per epoch since `start_epoch`. Without `staircase`,
    the rate changes at every step and `epoch` is fractional.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        self.initial_lr = initial_lr
        self.multiplier = (
            multiplier if callable(multiplier) else lambda e: multiplier ** (e - start_epoch)
        )
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self._epoch = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._steps = self.steps_per_epoch or self.params.get("steps")
        if not (self.staircase or self._steps):
            raise UsageError(
                "The rate changes by step, and the length of an epoch is not known. "
                "Pass steps_per_epoch."
            )
        settable_rate(self.model)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        if self._epoch < self.start_epoch or ended or (self.staircase and batch > 0):
            return
        epoch = self._epoch if self.staircase else self._epoch + batch / self._steps
        optimizer = self.model.optimizer
        old, new = self._rate(), self.initial_lr * self.multiplier(epoch)
        optimizer.learning_rate.assign(new)
        if self.momentum_correction and old and old != self._rate():
            # Keras keeps the old rate inside the velocity. Its momentum is a constant of the
            # traced step, so the velocity is rescaled instead, to the same effect.
            inner = getattr(optimizer, "inner_optimizer", optimizer)
            velocities = (
                getattr(inner, "momentums", None) if getattr(inner, "momentum", 0) else None
            )
            for velocity in velocities or ():
                velocity.assign(velocity * (new / old))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _rate(self) -> float:
        return settable_rate(self.model)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate evenly from `initial_lr / size` to `initial_lr` over `warmup_epochs`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done = min(1.0, (epoch + 1 / self._steps) / warmup_epochs)
            return (1 + done * (hvd.size() - 1)) / hvd.size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch:
            print(f"Epoch {epoch + 1}: the warm-up has reached a rate of {self._rate():g}.")


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Saves the best model so far to `filepath`, which may also be set as an attribute."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        filepath: Any = None,
    ) -> None:
        stand_in = "best.weights.h5" if save_weights_only else "best.keras"
        super().__init__(
            filepath or stand_in, monitor, verbose, True, save_weights_only, mode, save_freq
        )
        self.filepath = filepath

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise UsageError('BestModelCheckpoint needs a file: pass filepath="best.keras".')
        super().on_train_begin(logs)
