"""`hvdnb.fit`: its arguments, checked and turned into a training loop."""

import os
import random
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from hvdnb.errors import UsageError
from hvdnb.training import settings
from hvdnb.training.argument_types import Callbacks, Data, Folder, Ownership, Parse, Verbosity
from hvdnb.training.checkpoints import Arguments, Checkpoints, FitState
from hvdnb.training.data.feeds import Position
from hvdnb.training.data.generator_feed import GeneratorFeed
from hvdnb.training.data.inputs import make_feed, split_for_validation, stated_ownership
from hvdnb.training.data.ownership import Request, check_no_leak
from hvdnb.training.evaluation import require_compiled
from hvdnb.training.gradients.sharded_update import check_can_shard
from hvdnb.training.keras import callback_rules, overrides
from hvdnb.training.keras.callbacks import (
    BroadcastGlobalVariablesCallback,
    LearningRateWarmupCallback,
    MetricAverageCallback,
    process_set_of,
    settable_rate,
)
from hvdnb.training.loop import FitLoop, FitPlan
from hvdnb.training.validation import Validation
from hvdnb.worker import exchange
from hvdnb.worker.context import note, worker


def fit(
    model: keras.Model,
    x: Data = None,
    y: Data = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: Verbosity = "auto",
    callbacks: Callbacks = None,
    validation_split: float = 0.0,
    validation_data: Data = None,
    shuffle: bool = True,
    class_weight: dict[int, float] | None = None,
    sample_weight: Data = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
    *,
    checkpoint: Folder | None = None,
    checkpoint_every: int | str | None = None,
    warmup_epochs: float = 0,
    parse: Parse = None,
    data: Ownership = None,
    verify: bool | None = None,
    shard_optimizer: bool = False,
) -> keras.callbacks.History:
    """`model.fit` on all ranks, with the result of one process at `batch_size` times their number.

    Every rank passes all the data, or its own part; `batch_size` is per worker. Returns a History.

    checkpoint: a folder to save to, and to resume from if it holds a checkpoint.
    checkpoint_every: epochs (1 by default), "500 steps" or a time such as "10m".
    warmup_epochs: the rate rises from 1/workers of the optimizer's to all of it.
    parse: turns one TFRecord into `(x, y)`, when `x` names TFRecord files.
    data: "same" if every rank holds all the data, "sharded" if each holds its own part.
        Without it, the rows decide.
    verify: whether to compare a few steps with one process first. By default that is done once,
        if the model holds your own code or carries state.
    shard_optimizer: during the fit, each rank holds and updates its part of the optimizer's state.
    """
    require_compiled(model)
    if process_set_of(model).process_set_id != 0:
        raise UsageError("hvdnb.fit trains on all ranks. For a process set, use model.fit.")
    if checkpoint is None and checkpoint_every is not None:
        raise UsageError("checkpoint_every needs a folder: add checkpoint=DIR.")
    if unfinished := worker().split_state:  # A fit in this cell may have broken off.
        unfinished.join()
    checkpoints = None if checkpoint is None else Checkpoints(checkpoint, checkpoint_every, model)
    arguments = {
        "x": x,
        "y": y,
        "batch_size": batch_size,
        "epochs": epochs,
        "verbose": verbose,
        "callbacks": callbacks,
        "validation_split": validation_split,
        "validation_data": validation_data,
        "shuffle": shuffle,
        "class_weight": class_weight,
        "sample_weight": sample_weight,
        "initial_epoch": initial_epoch,
        "steps_per_epoch": steps_per_epoch,
        "validation_steps": validation_steps,
        "validation_batch_size": validation_batch_size,
        "validation_freq": validation_freq,
    }
    stated = stated_ownership(data)
    run = partial(_fit, model, checkpoints, warmup_epochs, parse, stated, verify, shard_optimizer)
    with checkpoints or nullcontext():
        return overrides.call(model, "fit", overrides.given(fit, arguments), run)


def _fit(
    model: Any,
    checkpoints: Checkpoints | None,
    warmup_epochs: float,
    parse: Any,
    stated: str | None,
    verify: bool | None,
    shard_optimizer: bool,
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
) -> Any:
    """Takes the arguments of Keras's `fit`, as a model's own `fit` may have changed them."""
    epochs, initial_epoch, shuffle, class_weight, validation_split, warmup_epochs, shards = (
        settings.of_rank_0(
            epochs=epochs,
            initial_epoch=initial_epoch,
            shuffle=bool(shuffle),
            class_weight=class_weight,
            validation_split=0.0 if validation_data is not None else validation_split,
            warmup_epochs=warmup_epochs,
            shard_optimizer=bool(shard_optimizer),
        ).values()
    )
    if shards:
        check_can_shard(model)
    callbacks = _own_callbacks(callback_rules.as_list(callbacks))
    request = Request(stated=stated, steps=steps_per_epoch, epochs=epochs)
    feed = make_feed(model, x, y, sample_weight, batch_size, parse, request, shuffled=shuffle)
    if feed.endless and not steps_per_epoch:
        raise UsageError("The dataset repeats forever. Pass steps_per_epoch.")

    validation, feeds = None, [feed]
    held_out_size = validation_batch_size or batch_size
    if validation_split:
        feed, held_out = split_for_validation(feed, validation_split, held_out_size)
        validation = Validation(held_out, held_out_size, validation_steps, validation_freq, verify)
    elif validation_data is not None:
        request = Request(stated=stated, steps=validation_steps)
        if stated == "sharded":  # Many validate on all the data, beside their own part.
            request = replace(request, stated=None, presumes_parts=True)
        given = _unpack(validation_data)
        held_out = make_feed(model, *given, held_out_size, parse, request)
        check_no_leak(feed, held_out)
        feeds.append(held_out)
        validation = Validation(
            held_out, held_out_size, validation_steps, validation_freq, verify, given
        )

    own_steps = steps_per_epoch or feed.steps
    if warmup_epochs and not isinstance(feed, GeneratorFeed) and None in exchange.gather(own_steps):
        note("counting the batches for the warm-up; steps_per_epoch saves this pass.")
        own_steps = feed.count_steps()
    # Python's generator is the one that keras.utils.set_random_seed seeds for Keras's own draws.
    seed, lengths = zip(*exchange.gather((random.getrandbits(31), own_steps)), strict=True)
    run = Arguments(feeds, shuffle, class_weight, steps_per_epoch, validation_split, warmup_epochs)
    saved = checkpoints.find(run) if checkpoints else None
    state = saved or FitState(
        seed[0], worker().size, initial_epoch, position=Position(initial_epoch)
    )
    if warmup_epochs:
        state.full_rate = state.full_rate or exchange.broadcast(settable_rate(model))
        callbacks.insert(0, LearningRateWarmupCallback(state.full_rate, warmup_epochs))
    plan = FitPlan(
        feed=feed,
        epochs=epochs,
        steps=None if None in lengths else max(lengths),
        fixed_steps=bool(steps_per_epoch),
        shuffle=shuffle,
        class_weight=class_weight,
        validation=validation,
        verbose=verbose,
        verify=verify,
        shards_optimizer=shards and worker().size > 1,
    )
    try:
        return FitLoop(model, plan, state, callbacks, checkpoints).run(resumes=saved is not None)
    except BaseException:
        if state.full_rate and state.epoch < warmup_epochs:
            model.optimizer.learning_rate.assign(state.full_rate)  # Else the next fit aims lower.
        raise


def _own_callbacks(callbacks: list[Any]) -> list[Any]:
    if any(isinstance(callback, keras.callbacks.BackupAndRestore) for callback in callbacks):
        raise UsageError("BackupAndRestore is for one process. Pass checkpoint=DIR instead.")
    built_in = (BroadcastGlobalVariablesCallback, MetricAverageCallback)
    needed = [callback for callback in callbacks if not isinstance(callback, built_in)]
    callback_rules.note_files(needed)
    return callback_rules.writing_once(needed, by_path=False)


def _unpack(data: Any) -> tuple[Any, Any, Any]:
    """To x, y and weights. A list of paths is x alone."""
    is_group = isinstance(data, tuple | list) and not isinstance(data[0], str | os.PathLike)
    parts = [*(data if is_group else [data]), None, None]
    return parts[0], parts[1], parts[2]
