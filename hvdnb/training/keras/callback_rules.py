"""How users' callbacks, which were written for one process, are treated on many."""

import os
from collections.abc import Sequence
from typing import Any

import horovod.tensorflow as hvd
import keras

from hvdnb.errors import UsageError
from hvdnb.training import process_sets
from hvdnb.training.keras import trackers
from hvdnb.training.model_state import replicas
from hvdnb.training.process_sets import EVERYONE
from hvdnb.worker.context import worker
from hvdnb.worker.libraries import open_mlflow_run

_WRITERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.CSVLogger, keras.callbacks.TensorBoard)


def as_list(callbacks: Any) -> list[Any]:
    callbacks = getattr(callbacks, "callbacks", callbacks) or []
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]


def rank0(callback: keras.callbacks.Callback) -> keras.callbacks.Callback:
    """The callback on rank 0, and one that does nothing on the others. For trackers and writers.

    If making it already starts a run, pass its class or a function that makes it.
    """
    is_first = worker().rank == 0
    if not (isinstance(callback, keras.callbacks.Callback) or callable(callback)):
        raise UsageError("hvdnb.rank0 takes one Keras callback, or a function that makes it.")
    if not is_first:
        return keras.callbacks.Callback()
    return callback if isinstance(callback, keras.callbacks.Callback) else callback()


def note_files(callbacks: Sequence[Any]) -> None:
    """In a sweep, so that the notebook can tell when two trials write to one place."""
    if trial := worker().trial:
        for callback in callbacks:
            path = getattr(callback, "filename", None) or getattr(callback, "log_dir", None)
            if path and isinstance(callback, _WRITERS):
                trial.files.add(os.path.abspath(path))


def writing_once(callbacks: Sequence[Any], by_path: bool, process_set: Any = EVERYONE) -> list[Any]:
    """Leaves out writers that a lower rank also has; `by_path`, only if they write to one place."""

    def key(callback: Any) -> tuple[str, ...] | None:
        paths = (str(getattr(callback, name, "")) for name in ("filepath", "filename", "log_dir"))
        is_writer = isinstance(callback, _WRITERS) or trackers.is_mlflows(callback)
        return (type(callback).__name__, *(paths if by_path else ())) if is_writer else None

    own = [key(callback) for callback in callbacks], open_mlflow_run()
    everyone, runs = zip(*process_sets.gather(own, process_set), strict=True)
    trackers.keep_one_run(runs)
    lower = everyone[: process_set.ranks.index(hvd.rank())]
    taken = {key for keys in lower for key in keys} - {None}
    return [callback for callback in callbacks if key(callback) not in taken]


def share_restored_weights(
    model: Any, callbacks: Sequence[Any], process_set: Any = EVERYONE
) -> None:
    """Early stopping may have gone back to the best weights on one rank alone.

    No rank returns from this before all have closed their files.
    """
    restores = any(getattr(callback, "restore_best_weights", False) for callback in callbacks)
    everyone = process_sets.gather(restores, process_set)
    if any(everyone):
        root = process_set.ranks[everyone.index(True)]
        replicas.broadcast_variables(replicas.shared_weights(model), root, process_set)
