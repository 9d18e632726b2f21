"""The files that stay on a host when MPI's launcher or the agent is killed, and their removal.

They are written down outside the cluster's folder, so that the next agent on the host finds them
whichever cluster that belongs to.
"""

import os
import re
import secrets
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from hvdnb.protocol import codec
from hvdnb.system.files import write_privately
from hvdnb.system.processes import ProcessId

_SEGMENT = re.compile(r"/dev/shm/(sm|vader)_segment\.[^/]+")
# Only those that are named after one process. Others may hold several jobs.
_SESSION_FOLDER = re.compile(r"/.*/(ompi\.\d+|prte(d|run)\.[^/]+\.\d+\.\d+)")


@dataclass(frozen=True)
class _Note:
    agent: ProcessId
    # With their inodes, since a later job may come by the same names.
    paths: dict[str, int]


def _notes_folder() -> Path:
    """Raises OSError unless it is this user's alone: its notes say what to delete."""
    folder = Path(tempfile.gettempdir(), f"hvdnb.{os.getuid()}.leftovers")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(folder)
    return folder


def note_mpis(agent: ProcessId) -> None:
    """In a rank, once MPI has started."""
    paths = [each.path for each in psutil.Process().memory_maps() if _SEGMENT.fullmatch(each.path)]
    if _SESSION_FOLDER.fullmatch(session := os.environ.get("PMIX_SERVER_TMPDIR", "")):
        paths.append(session)
    note(agent, paths)


def note(agent: ProcessId, paths: list[str]) -> None:
    with suppress(OSError):
        text = codec.encode(_Note(agent, {path: os.stat(path).st_ino for path in paths}))
        write_privately(_notes_folder() / f"{secrets.token_hex(8)}.json", text)


def remove(also_of: ProcessId | None = None) -> None:
    """Those of agents that have ended, and of the one that is named."""
    with suppress(OSError):
        for file in _notes_folder().glob("*.json"):
            with suppress(OSError, ValueError):
                found = codec.decode(file.read_text(), _Note)
                if found.agent == also_of or _has_ended(found.agent):
                    file.unlink()
                    _remove_paths(found.paths)


def _has_ended(agent: ProcessId) -> bool:
    """Several hosts may share a TMPDIR, and each can judge only its own processes."""
    boot = ProcessId.of(os.getpid()).birth.partition("/")[0]
    return agent.birth.startswith(boot) and not agent.is_alive()


def _remove_paths(paths: dict[str, int]) -> None:
    for path, inode in paths.items():
        with suppress(OSError):
            if os.lstat(path).st_ino != inode:
                continue
            if os.path.isdir(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)
