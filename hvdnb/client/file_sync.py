"""`--sync`: finds the files that have changed, for the hosts that do not share them."""

import os
import secrets
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from hvdnb.errors import UsageError
from hvdnb.placement.layout import Placement
from hvdnb.protocol.requests import SyncedFile

_MOST_FILES, _MOST_BYTES = 10_000, 256 * 1024**2

# Runs a worker's function, given by name, on all ranks, and returns their results.
CallOnRanks = Callable[..., list[Any]]


def check_paths(paths: Sequence[str]) -> None:
    for path in paths:
        if not os.path.exists(path):
            raise UsageError(f"--sync: there is no {path}. Name a file or folder on this machine.")
    _scan(paths)


class FileSync:
    """For one launch of the workers."""

    def __init__(self, paths: Sequence[str], placements: Sequence[Placement]) -> None:
        self._paths = paths
        self._writers = [placement.rank for placement in placements if placement.local_rank == 0]
        self._needs: dict[int, list[str]] | None = None
        # The files that the hosts have. The version is unknown for those of earlier workers.
        self._sent: dict[str, tuple[int, ...] | None] = {}
        self._working_folder = ""

    def update(self, call: CallOnRanks, working_folder: str) -> None:
        if not self._paths:
            return
        if self._needs is None:
            self._needs = self._find_needs(call)
        found = _scan(sorted({path for paths in self._needs.values() for path in paths}))
        gone = [path for path in self._sent.keys() - found.keys() if not os.path.isfile(path)]
        changed = [path for path in found if _version(found[path]) != self._sent.get(path)]
        files = [SyncedFile(path, None, 0) for path in gone]
        files += [_read(path, found[path]) for path in changed]
        if files or working_folder != self._working_folder:
            call("hvdnb.worker.synced_files:write", self._needs, files, working_folder)
        self._sent = {path: _version(status) for path, status in found.items()}
        self._working_folder = working_folder

    def _find_needs(self, call: CallOnRanks) -> dict[int, list[str]]:
        """On a shared folder nothing may be written, since it could undo a newer edit."""
        name, markers = f".hvdnb-{secrets.token_hex(8)}", {}
        with ExitStack() as cleanup:
            for path in self._paths:
                marker = Path(path if os.path.isdir(path) else os.path.dirname(path), name)
                markers[path] = str(marker)
                with suppress(OSError):  # Where that fails, equal files are still left alone.
                    marker.touch()
                    cleanup.callback(marker.unlink)
            by_rank = call("hvdnb.worker.synced_files:unshared", markers)
        for rank in self._writers:
            self._sent |= {path: None for copies in by_rank[rank].values() for path in copies}
        return {rank: list(by_rank[rank]) for rank in self._writers}


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


def _read(path: str, status: os.stat_result) -> SyncedFile:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(
            f"--sync cannot read {path}: {error.strerror}. Make it readable, or move it away."
        ) from None
    return SyncedFile(path, content, stat.S_IMODE(status.st_mode))


def _scan(roots: Sequence[str]) -> dict[str, os.stat_result]:
    found, size = {}, 0
    for root in roots:
        for path in _files_in(root):
            with suppress(FileNotFoundError):
                if path not in found and stat.S_ISREG((status := os.stat(path)).st_mode):
                    found[path] = status
                    size += status.st_size
            if len(found) > _MOST_FILES or size > _MOST_BYTES:
                raise UsageError(
                    f"--sync takes at most {_MOST_FILES:,} files and {_MOST_BYTES // 1024**2} MB, "
                    f"and {root} goes past that. Name only the code, and keep data out of it."
                )
    return found


def _files_in(root: str) -> Iterator[str]:
    if not os.path.isdir(root):
        yield root
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not _is_left_out(Path(folder, name))]
        yield from (os.path.join(folder, name) for name in names if not name.startswith("."))


def _is_left_out(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return is_environment or folder.name.startswith(".") or folder.name == "__pycache__"
