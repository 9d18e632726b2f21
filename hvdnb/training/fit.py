"""`hvdnb.fit`: its arguments, checked and turned into a training loop."""

import os
import random
from typing import Any

import keras

from hvdnb.engine.context import note, worker
from hvdnb.errors import UsageError
from hvdnb.training import callback_rules, exchange
from hvdnb.training.callbacks import (
    BroadcastGlobalVariablesCallback,
    LearningRateWarmupCallback,
    MetricAverageCallback,
    process_set_of,
    settable_rate,
)
from hvdnb.training.checkpoints import Checkpoints, FitState
from hvdnb.training.data.feeds import GeneratorFeed, Position
from hvdnb.training.data.inputs import make_feed, split_for_validation
from hvdnb.training.evaluation import require_compiled
from hvdnb.training.loop import Loop, Plan


def fit(
    model: Any,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: Any = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool = True,
    class_weight: dict[int, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
    *,
    checkpoint: Any = None,
    checkpoint_every: int | str | None = None,
    warmup_epochs: float = 0,
    parse: Any = None,
) -> Any:
    """`model.fit` on all ranks, with the result of one process at `batch_size` times their number.

    Every rank passes the whole data; `batch_size` is per worker. Returns a History.

    checkpoint: a folder to save to, and to resume from if it holds a checkpoint.
    checkpoint_every: epochs (1 by default), "500 steps" or a time such as "10m".
    warmup_epochs: the rate rises from 1/workers of the optimizer's to all of it.
    parse: turns one TFRecord into `(x, y)`, when `x` names TFRecord files.
    """
    require_compiled(model)
    if process_set_of(model).process_set_id != 0:
        raise UsageError("hvdnb.fit trains on all ranks. For a process set, use model.fit.")
    if checkpoint is None and checkpoint_every is not None:
        raise UsageError("checkpoint_every needs a folder: add checkpoint=DIR.")
    checkpoints = None if checkpoint is None else Checkpoints(checkpoint, checkpoint_every, model)
    callbacks = _own_callbacks(callback_rules.as_list(callbacks))

    data = (x, y, sample_weight)
    if validation_split and validation_data is None:
        data, validation_data = split_for_validation(data, validation_split)
    feed = make_feed(model, *data, batch_size, parse, shuffled=bool(shuffle))
    if feed.endless and not steps_per_epoch:
        raise UsageError("The dataset repeats forever. Pass steps_per_epoch.")
    validation = None
    if validation_data is not None:
        val_x, val_y, val_weight = _unpack(validation_data)
        validation = make_feed(
            model, val_x, val_y, val_weight, validation_batch_size or batch_size, parse
        )

    own_steps = steps_per_epoch or feed.steps
    if warmup_epochs and own_steps is None and not isinstance(feed, GeneratorFeed):
        note("counting the batches for the warm-up; steps_per_epoch saves this pass.")
        own_steps = sum(1 for _ in feed.batches(Position(), None))
    # Python's generator is the one that keras.utils.set_random_seed seeds for Keras's own draws.
    seed, lengths = zip(*exchange.gather((random.getrandbits(31), own_steps)), strict=True)
    saved = checkpoints.find() if checkpoints else None
    state = saved or FitState(
        seed[0], worker().size, initial_epoch, position=Position(initial_epoch)
    )
    if warmup_epochs:
        state.full_rate = state.full_rate or exchange.broadcast(settable_rate(model))
        callbacks.insert(0, LearningRateWarmupCallback(state.full_rate, warmup_epochs))
    plan = Plan(
        feed=feed,
        epochs=epochs,
        steps=None if None in lengths else max(lengths),
        fixed_steps=bool(steps_per_epoch),
        shuffle=bool(shuffle),
        class_weight=class_weight,
        validation=validation,
        validation_steps=validation_steps,
        validation_freq=validation_freq,
        verbose=verbose,
    )
    try:
        return Loop(model, plan, state, callbacks, checkpoints).run(resumes=saved is not None)
    except BaseException:
        if state.full_rate and state.epoch < warmup_epochs:
            model.optimizer.learning_rate.assign(state.full_rate)  # Else the next fit aims lower.
        raise


def _own_callbacks(callbacks: list[Any]) -> list[Any]:
    if any(isinstance(callback, keras.callbacks.BackupAndRestore) for callback in callbacks):
        raise UsageError("BackupAndRestore is for one process. Pass checkpoint=DIR instead.")
    built_in = (BroadcastGlobalVariablesCallback, MetricAverageCallback)
    needed = [callback for callback in callbacks if not isinstance(callback, built_in)]
    return callback_rules.writing_once(needed, by_path=False)


def _unpack(data: Any) -> list[Any]:
    """To x, y and weights. A list of paths is x alone."""
    is_group = isinstance(data, tuple | list) and not isinstance(data[0], str | os.PathLike)
    return [*(data if is_group else [data]), None, None][:3]
