"""A folder of checkpoints. Each is a subfolder that appears whole or not at all:

checkpoint-000007/model.keras   an ordinary Keras model, with its optimizer
checkpoint-000007/state.json    the format's version, what the run is, where training stood
checkpoint-000007/arrays.npz    arrays that state.json refers to
"""

import errno
import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hvdnb.errors import HvdnbError, UsageError
from hvdnb.worker.context import note

FORMAT = 1
KEPT = 3
MODEL_FILE = "model.keras"
_WEIGHTS_FILE = "model.weights.h5"
_DRAFT = ".checkpoint-partial"
_NAN_MARK = ".went-nan"


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    matches = (
        re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*/")
    )
    found = [(int(match[1]), folder / match[0]) for match in matches if match]
    return sorted(found)


def oldest_first(folder: Path) -> list[Path]:
    return [path for _, path in _numbered(folder) if (path / "arrays.npz").exists()]


def prove_writable(folder: Path) -> None:
    """Before hours of training depend on it."""
    (folder / _DRAFT).mkdir(exist_ok=True)
    shutil.rmtree(folder / _DRAFT)


def write(folder: Path, model: Any, state: dict[str, Any]) -> None:
    draft = folder / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir()
        _write_model(draft, model)
        _write_state(draft, state)
        for path in draft.iterdir():
            _sync(path)
        number = max((number for number, _ in _numbered(folder)), default=0) + 1
        draft.rename(folder / f"checkpoint-{number:06d}")
        _sync(folder)
        (folder / _NAN_MARK).unlink(missing_ok=True)
        for old in oldest_first(folder)[:-KEPT]:
            shutil.rmtree(old.rename(draft))
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_model(draft: Path, model: Any) -> None:
    try:
        model.save(str(draft / MODEL_FILE))
    except Exception as error:  # A configuration can fail in any way.
        if _system_error(error):
            raise
        note(f"{model.name!r} has no usable get_config, so checkpoints hold its weights alone.")
        _write_weights(draft, model)


def _write_weights(draft: Path, model: Any) -> None:
    """Through Keras's archive: `save_weights` lets HDF5 write, which crashes on a full disk."""
    getters = ("get_config", "get_build_config", "get_compile_config")
    vars(model).update(dict.fromkeys(getters, dict))
    try:
        model.save(str(draft / MODEL_FILE))
    finally:
        for name in getters:
            del vars(model)[name]
    with zipfile.ZipFile(draft / MODEL_FILE) as archive:
        archive.extract(_WEIGHTS_FILE, draft)
    (draft / MODEL_FILE).unlink()


def _write_state(draft: Path, state: dict[str, Any]) -> None:
    arrays: dict[str, Any] = {}

    def store(value: Any) -> Any:
        if np.ndim(value) == 0 and not isinstance(value, np.ndarray):
            return np.asarray(value).item() if hasattr(value, "dtype") else str(value)
        array = np.asarray(value)
        # NumPy would not read back strings held as objects, nor bfloat16.
        plain_type = {"O": bytes, "V": np.float32}.get(array.dtype.kind, array.dtype)
        arrays[key := f"array{len(arrays)}"] = array.astype(plain_type, copy=False)
        return {"$array": key}

    (draft / "state.json").write_text(json.dumps({"format": FORMAT, **state}, default=store))
    np.savez(draft / "arrays.npz", **arrays)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _system_error(error: BaseException | None) -> int | None:
    """Its number. Zip files hide it behind later errors, and HDF5 puts it in a text."""
    while error is not None:
        if isinstance(error, OSError) and error.errno:
            return error.errno
        if match := re.search(r"errno = (\d+)", str(error)):
            return int(match[1])
        error = error.__context__
    return None


@contextmanager
def explaining_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        number = _system_error(error)
        if number is None or isinstance(error, HvdnbError):
            raise
        is_full = number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space there" if is_full else "See that it exists and can be written"
        raise HvdnbError(
            f"A checkpoint could not be written to {folder}: {os.strerror(number)}. The model in "
            "memory keeps its weights, and no earlier checkpoint was changed. "
            f"{remedy} and run the fit again, or choose another checkpoint folder."
        ) from None


def read_state(path: Path) -> dict[str, Any]:
    try:
        with np.load(path / "arrays.npz") as arrays:
            state = json.loads(
                (path / "state.json").read_text(),
                object_hook=lambda entry: arrays[entry["$array"]] if "$array" in entry else entry,
            )
        version = state["format"]
    except Exception as error:
        raise _damaged(path, error) from None
    if version != FORMAT:
        raise UsageError(
            f"{path} has format {version}, and this hvdnb reads format {FORMAT}. "
            "Upgrade hvdnb, or choose another folder."
        )
    return state


def load_weights(path: Path, model: Any) -> None:
    """The state of the optimizers that Keras knows of comes with them."""
    name = _WEIGHTS_FILE if (path / _WEIGHTS_FILE).exists() else MODEL_FILE
    try:
        model.load_weights(str(path / name))
    except Exception as error:
        raise _damaged(path, error) from None


def saved_arrays(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """What Keras has saved, by its place in the file."""
    try:
        with ExitStack() as stack:
            source: Any = path / _WEIGHTS_FILE
            if not source.exists():
                archive = stack.enter_context(zipfile.ZipFile(path / MODEL_FILE))
                source = stack.enter_context(archive.open(_WEIGHTS_FILE))
            file = stack.enter_context(h5py.File(source, "r"))
            names: list[str] = []
            file.visit(names.append)
            for name in names:
                if isinstance(file[name], h5py.Dataset):
                    yield name, np.asarray(file[name])
    except Exception as error:
        raise _damaged(path, error) from None


def mark_nan(folder: Path) -> None:
    """Tells the next fit how this one ended. The next checkpoint removes the mark."""
    with suppress(OSError):
        (folder / _NAN_MARK).touch()


def is_marked_nan(folder: Path) -> bool:
    return (folder / _NAN_MARK).exists()


def _damaged(path: Path, error: Exception) -> UsageError:
    return UsageError(
        f"{path} cannot be read ({error}). Delete it to resume from the checkpoint before it."
    )
