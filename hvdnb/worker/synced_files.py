"""Writes the files of `--sync` on a host that does not share them with the notebook."""

import importlib
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from hvdnb.errors import UsageError
from hvdnb.protocol.requests import SyncedFile
from hvdnb.system.files import appearing_whole
from hvdnb.toolchain.store import cache_folder
from hvdnb.worker.context import worker


def on_this_host(path: str) -> str:
    """The notebook's path, or its stand-in where this host does not let that be made."""
    if not os.path.isabs(path) or os.path.exists(path):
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


def unshared(markers: Mapping[str, str]) -> list[str]:
    """Those paths whose marker, which the notebook has just put there, cannot be seen here."""
    return [path for path, marker in markers.items() if not os.path.exists(marker)]


def write(
    needs: Mapping[int, Sequence[str]], files: Sequence[SyncedFile], working_folder: str
) -> None:
    """`needs` has, for one rank of each host, the paths that it lacks."""
    importlib.invalidate_caches()
    roots = needs.get(worker().rank, ())
    own = [file for file in files if any(map(Path(file.path).is_relative_to, roots))]
    try:
        if roots and working_folder:
            _made(working_folder)
        for file in own:
            _write(file)
    except OSError as error:
        raise UsageError(
            f"--sync cannot write {error.filename} on {socket.gethostname()}: {error.strerror}. "
            "Make that folder writable there, or share it and leave --sync out."
        ) from None


def _write(file: SyncedFile) -> None:
    folder, name = os.path.split(file.path)
    target = _made(folder) / name
    if target.is_file():
        if target.read_bytes() == file.content:
            os.utime(target, ns=(file.changed, file.changed))
            return
        # A file system may round the time up.
        if target.stat().st_mtime_ns > file.changed + 10**9:
            _set_aside(target)
    if file.content is None:
        target.unlink(missing_ok=True)
        return
    with appearing_whole(target) as draft:
        draft.write_bytes(file.content)
        draft.chmod(file.mode)
        os.utime(draft, ns=(file.changed, file.changed))


def _set_aside(target: Path) -> None:
    names = (target.with_name(f"{target.name}.~{number}~") for number in count(1))
    backup = next(name for name in names if not name.exists())
    with suppress(FileNotFoundError):  # Another host may share this folder.
        target.rename(backup)
        where = f"{target} was newer on {socket.gethostname()}"
        print(f"hvdnb: {where}, and is kept there as {backup.name}.", file=sys.stderr)
