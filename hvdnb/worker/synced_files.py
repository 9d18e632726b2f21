"""Writes the files of `--sync` on a host that does not share them with the notebook.

A record in the cache has each copy's checksum. It tells copies, which may be replaced or deleted,
from files that the host has made or changed, which are set aside.
"""

import hashlib
import importlib.util
import os
import shutil
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

from hvdnb.errors import UsageError
from hvdnb.protocol.requests import SyncedFile
from hvdnb.system.files import appearing_whole
from hvdnb.toolchain.store import cache_folder, digest, read_record, write_record
from hvdnb.worker.context import note, worker


def on_this_host(path: str) -> str:
    """The notebook's path, or its stand-in where this host does not let that be made."""
    if not os.path.isabs(path) or os.path.isdir(path):
        return path
    return str(_stand_in(path)) if os.path.exists(_stand_in(path)) else path


def _stand_in(path: str) -> Path:
    return cache_folder() / "sync" / path.lstrip("/")


def _made(folder: str) -> Path:
    with suppress(OSError):
        os.makedirs(on_this_host(folder), exist_ok=True)
        return Path(on_this_host(folder))
    _stand_in(folder).mkdir(parents=True, exist_ok=True)
    return _stand_in(folder)


def _record(root: str) -> Path:
    return cache_folder() / "sync-records" / f"{digest([socket.gethostname(), root])}.json"


@cache
def _checksums(root: str) -> dict[str, str]:
    """Of this host's copies, by the notebook's path."""
    return read_record(_record(root)).get("checksums", {})


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def unshared(markers: Mapping[str, str]) -> dict[str, list[str]]:
    """The paths whose fresh marker from the notebook is not seen here, each with its copies."""
    hidden = [root for root, marker in markers.items() if not os.path.exists(marker)]
    return {root: list(_checksums(root)) for root in hidden}


def write(
    needs: Mapping[int, Sequence[str]], files: Sequence[SyncedFile], working_folder: str
) -> None:
    """`needs` has, for one rank of each host, the paths that it lacks. Deletions come first."""
    importlib.invalidate_caches()
    if worker().rank not in needs:
        return
    try:
        if working_folder:
            _made(working_folder)
        for root in needs[worker().rank]:
            _update(root, [file for file in files if Path(file.path).is_relative_to(root)])
    except OSError as error:
        path = error.filename2 or error.filename
        raise UsageError(
            f"--sync cannot write {path} on {socket.gethostname()}: {error.strerror}. "
            "Make that folder writable there, or share it and leave --sync out."
        ) from None


def _update(root: str, files: Sequence[SyncedFile]) -> None:
    checksums = _checksums(root)
    try:
        for file in files:
            folder = os.path.dirname(root) if file.path == root else root
            top = _made(folder)
            target = top / os.path.relpath(file.path, folder)
            if file.content is None:
                _delete(target, top, checksums.pop(file.path, None))
            else:
                _write(target, top, file.content, file.mode, checksums.get(file.path))
                checksums[file.path] = _checksum(file.content)
    finally:
        with suppress(OSError):
            _record(root).parent.mkdir(parents=True, exist_ok=True)
            write_record(_record(root), {"checksums": checksums})


def _write(target: Path, top: Path, content: bytes, mode: int, earlier: str | None) -> None:
    present = _read(target)
    if present == content:
        with suppress(OSError):
            target.chmod(mode)
        return
    if target.is_dir() or (present is not None and _checksum(present) != earlier):
        _set_aside(target)
    for parent in target.parents:
        if parent.is_relative_to(top) and parent.is_file():
            _set_aside(parent)
    target.parent.mkdir(parents=True, exist_ok=True)
    with appearing_whole(target) as draft:
        draft.write_bytes(content)
        draft.chmod(mode)
    if target.suffix == ".py":  # Python misses an edit within a second that keeps the size.
        Path(importlib.util.cache_from_source(str(target))).unlink(missing_ok=True)


def _delete(target: Path, top: Path, earlier: str | None) -> None:
    if (present := _read(target)) is None:
        return
    if _checksum(present) != earlier:
        _set_aside(target)
    target.unlink(missing_ok=True)
    # An empty folder could still be imported.
    for folder in target.parents:
        if folder == top or Path.cwd().is_relative_to(folder):
            break
        if all(entry.name == "__pycache__" for entry in folder.glob("*")):
            shutil.rmtree(folder, ignore_errors=True)


def _read(target: Path) -> bytes | None:
    with suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return target.read_bytes()
    return None


def _set_aside(target: Path) -> None:
    names = (target.with_name(f"{target.name}.~{number}~") for number in count(1))
    backup = next(name for name in names if not name.exists())
    with suppress(FileNotFoundError):  # Another host may share this folder.
        target.rename(backup)
        note(f"{socket.gethostname()} had its own {target}, which is kept there as {backup.name}.")
