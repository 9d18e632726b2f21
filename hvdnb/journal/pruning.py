"""Keeps the journals within their bounds."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from hvdnb.journal.store import Journal, NewerFormat, Unreadable

# The latest cells stay, and as many older ones with curves, so small cells do not push a fit out.
MOST_CELLS = 200
MOST_BYTES = 64 * 1024**2
_EVERY_CELLS = 20
_UNUSED_SECONDS = 180 * 86400
_DRAFT_SECONDS = 3600


def prune_if_due(journal: Journal, id: int) -> None:
    """`id` is that of a cell that has just begun."""
    if id % _EVERY_CELLS == 1:
        _prune_cells(journal)
        _remove_untouched(list(journal.path.glob(".draft-*")), _DRAFT_SECONDS)  # Left by kills.
        _remove_untouched(list(journal.path.parent.glob("*/")), _UNUSED_SECONDS)


def _prune_cells(journal: Journal) -> None:
    kept = used = 0
    for id in reversed(journal.ids()):
        with suppress(OSError):  # Another kernel may be pruning too.
            file = journal.file(id)
            size = file.stat().st_size
            fits = used + size <= MOST_BYTES and kept < 2 * MOST_CELLS
            if (fits and kept < MOST_CELLS) or _is_worth_keeping(journal, id, fits):
                kept, used = kept + bool(size), used + size
            else:
                file.unlink()


def _is_worth_keeping(journal: Journal, id: int, fits: bool) -> bool:
    try:
        run = journal.read(id)
    except NewerFormat:
        return True
    except Unreadable:
        return False
    return run is not None and (run.status == "running" or (fits and bool(run.curved_tasks)))


def _remove_untouched(folders: list[Path], seconds: float) -> None:
    for folder in folders:
        with suppress(OSError):
            if folder.stat().st_mtime < time.time() - seconds:
                shutil.rmtree(folder)
