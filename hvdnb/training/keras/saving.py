"""Lets all ranks save a model to one path: the file is written once on a host, and always whole.

A rank may be saving alone, so there is no collective. Ranks of one host take turns through a record
in the host's folder. Hosts may or may not share the path, so each writes, and labels what it wrote.
"""

import fcntl
import functools
import hashlib
import inspect
import io
import json
import os
import shutil
import sys
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdnb.config.values import name_ranks
from hvdnb.internals.keras import KERAS, all_layers
from hvdnb.worker.context import note, worker

_LABEL = "user.hvdnb.model"
_REMEDY = "Put hvd.rank() in the path, or save under `if hvd.rank() == 0:`."
# Keras's ways to save call each other.
_saving = threading.local()


class _Record:
    """The saves of this host's ranks to one path, in the current job."""

    def __init__(self, path: Path) -> None:
        self._path = path
        name = hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
        if trial := worker().trial:
            name += f"-{trial.number}"
            trial.files.add(str(path))
        self._file = worker().folder / "saves" / f"{worker().jobs}-{name}"

    def save(self, content: str, write: Callable[[], Any]) -> Any:
        """Writes, unless another rank has written the same since this rank's last save."""
        rank = worker().rank
        worker().afterwards[str(self._file)] = self._conclude
        with self._locked() as record:
            saves = record["saves"]
            last = max((n for n, save in enumerate(saves) if rank in save["ranks"]), default=-1)
            same = next((save for save in saves[last + 1 :] if save["content"] == content), None)
            if same and record["stamp"] == self._stamp():
                same["ranks"].append(rank)
                return None
            result = write()
            with suppress(OSError):  # Not every file system has extended attributes.
                os.setxattr(self._path, _LABEL, content.encode())
            saves.append({"content": content, "ranks": [rank]})
            record["stamp"] = self._stamp()
            return result

    def _conclude(self) -> None:
        """Only now is it clear that a rank with another model was not just ahead of the others."""
        with suppress(OSError, ValueError):  # The first rank to get here takes the record away.
            taken = self._file.rename(self._file.with_suffix(f".{worker().rank}"))
            text = taken.read_text()
            taken.unlink()
            saves = json.loads(text)["saves"]
            last = {rank: save for save in saves for rank in save["ranks"]}
            if lost := sorted(rank for rank in last if _is_lost(last[rank], saves[-1])):
                note(
                    f"the ranks saved different models to {self._path}. It holds that of "
                    f"{name_ranks(sorted(saves[-1]['ranks']))}, not that of {name_ranks(lost)}. "
                    + _REMEDY
                )
            elif worker().trial:  # The notebook names trials that share a file.
                return
            elif os.getxattr(self._path, _LABEL).decode() != saves[-1]["content"]:
                note(
                    f"the ranks saved different models to {self._path}, from different hosts. "
                    + _REMEDY
                )

    @contextmanager
    def _locked(self) -> Iterator[dict[str, Any]]:
        record: dict[str, Any] = {"saves": [], "stamp": None}
        file = None
        try:
            # Without a record every rank writes, which is slower but as safe.
            with suppress(OSError, ValueError):
                self._file.parent.mkdir(exist_ok=True)
                file = self._file.open("a+b", buffering=0)
                fcntl.flock(file, fcntl.LOCK_EX)
                file.seek(0)
                record = json.loads(file.read())
            yield record
            if file:
                with suppress(OSError):
                    file.truncate(0)
                    file.write(json.dumps(record).encode())
        finally:
            if file:
                file.close()

    def _stamp(self) -> list[int] | None:
        """Changes if the cell removes or replaces the file between two ranks' saves."""
        with suppress(OSError):
            status = self._path.stat()
            return [status.st_ino, status.st_size, status.st_mtime_ns]
        return None


def _is_lost(save: dict[str, Any], final: dict[str, Any]) -> bool:
    """A rank that has saved the same model may go on to replace it alone, as a checkpoint does."""
    return save["content"] != final["content"] and set(save["ranks"]).isdisjoint(final["ranks"])


def _content(model: Any, how: str) -> str:
    """Equal for replicas, whose layers' names and random states may differ."""
    total = zlib.crc32(how.encode())
    for layer in all_layers(model):
        settings = [type(layer).__name__]
        for name, value in vars(layer).items():
            if not name.startswith("_") and name not in ("name", "seed", "built", "stop_training"):
                if isinstance(value, int | float | str):
                    settings.append(f"{name}={value}")
                elif name in ("activation", "function"):
                    settings.append(getattr(value, "__name__", ""))
        total = zlib.crc32(repr(sorted(settings)).encode(), total)
    with suppress(ValueError):  # Keras 2 refuses to list the weights of an unbuilt model.
        for weight in model.weights:
            if hasattr(weight, "numpy"):  # Keras 2 lists a lookup's table too.
                value = np.asarray(weight.numpy())
                data = repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
                total = zlib.crc32(data, total)
    return str(total)


def _write_whole(path: str, write: Callable[[str], Any]) -> Any:
    """Writes into a hidden folder, and renames each file into place. Some formats have several."""
    target = Path(os.path.abspath(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # A folder may be a mount of its own, into which nothing can be renamed from beside it.
        drafts = tempfile.mkdtemp(
            prefix=".hvdnb-", dir=target if target.is_dir() else target.parent
        )
    except OSError:
        return write(path)  # Keras names the fault, or finds that the file itself can be written.
    draft, printed = os.path.join(drafts, target.name) + "/" * path.endswith("/"), io.StringIO()
    try:
        with redirect_stdout(printed):
            result = write(draft)
        for source in sorted(Path(drafts).rglob("*")):
            _move(source, (target.parent / source.relative_to(drafts)).resolve())
        return result
    except Exception as error:
        error.args = tuple(a.replace(draft, path) if isinstance(a, str) else a for a in error.args)
        raise
    finally:
        shutil.rmtree(drafts, ignore_errors=True)
        print(printed.getvalue().replace(draft, path), end="")


def _move(source: Path, destination: Path) -> None:
    if source.is_dir():
        destination.mkdir(exist_ok=True)
        return
    with suppress(OSError):
        shutil.copymode(destination, source)
    try:
        source.replace(destination)
    except OSError:  # A link to another file system, or a file that is mounted by itself.
        shutil.copyfile(source, destination)


def _for_all_ranks(save: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(save)
    model_argument, path_argument = list(signature.parameters)[:2]

    @functools.wraps(save)
    def save_once(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        model, path = call.arguments[model_argument], call.arguments[path_argument]
        path = os.fspath(path) if isinstance(path, os.PathLike) else path
        is_file = isinstance(path, str) and path and "://" not in path
        if getattr(_saving, "now", False) or not (is_file and isinstance(model, keras.Model)):
            return save(*args, **kwargs)
        has_strategy = isinstance(
            model.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy
        )
        if has_strategy and keras.__name__ == "tf_keras":
            return save(*args, **kwargs)  # Keras 2 lets only the strategy's chief write.

        def write_to(place: str) -> Any:
            call.arguments[path_argument] = place
            return save(*call.args, **call.kwargs)

        def write() -> Any:
            if not call.arguments.get("overwrite", True) and os.path.exists(path):
                return write_to(path)  # Keras asks first.
            return _write_whole(path, write_to)

        _saving.now = True
        try:
            if has_strategy:  # Reading its variables can be a collective, so no rank may wait.
                return write()
            how = "weights" if "weights" in save.__name__ else "model"
            return _Record(Path(path).resolve()).save(_content(model, how), write)
        finally:
            _saving.now = False

    return save_once


def install() -> None:
    if worker().size == 1:
        return
    for name in ("save", "save_weights", "export"):
        KERAS.patch(keras.Model, name, _for_all_ranks(getattr(keras.Model, name)))
    for name in ("save_model", "save_weights"):
        if original := getattr(keras.saving, name, None):
            replacement = _for_all_ranks(original)
            # It is also in keras.models, and in the copies of both that are tf.keras.
            for title, module in list(sys.modules.items()):
                is_public = title.startswith(keras.__name__) and ".src" not in title
                if is_public and vars(module).get(name) is original:
                    KERAS.patch(module, name, replacement)
