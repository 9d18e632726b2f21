"""Where hvdnb keeps wheels, logs, locks and small versioned records."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from hvdnb.system.files import appearing_whole

RECORD_FORMAT = 1

Report = Callable[[str, float | None], None]


def report_nothing(stage: str, fraction: float | None) -> None:
    """The `Report` of a caller that shows no progress."""


def digest(value: object) -> str:
    """A short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def cache_folder() -> Path:
    chosen = os.environ.get("HVDNB_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("hvdnb")


def environment_folder() -> Path:
    """The part of the user's cache that belongs to the running Python environment."""
    return cache_folder() / "environments" / digest([sys.prefix, sys.version_info[:2]])


def read_record(path: Path) -> dict[str, Any]:
    """A missing, damaged or differently versioned record reads as empty, so it is made again."""
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}
    if not isinstance(record, dict) or record.pop("format", None) != RECORD_FORMAT:
        return {}
    return record


def write_record(path: Path, record: dict[str, Any]) -> None:
    with appearing_whole(path) as draft:
        draft.write_text(json.dumps({"format": RECORD_FORMAT, **record}, indent=1), "utf-8")


@contextmanager
def locked(path: Path, report: Report) -> Iterator[None]:
    """Holds a lock that the system releases when its holder dies."""
    # filelock imports asyncio, which a start with nothing to do need not wait for.
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    waiting = "Waiting for another process that is setting up Horovod"
    lock: filelock.BaseFileLock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        report(waiting, None)
        lock.acquire()
    except OSError:  # Cray's DVS, and NFS without its lock daemon, have no such locks.
        lock = filelock.SoftFileLock(f"{path}.held")
        if os.path.exists(lock.lock_file):
            report(f"{waiting}. If there is none, delete {lock.lock_file}", None)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
