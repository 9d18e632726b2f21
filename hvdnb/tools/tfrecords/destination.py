"""Filling the destination completely or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hvdnb.errors import UsageError
from hvdnb.tools.tfrecords.manifest import INCOMPLETE, MANIFEST


def check_unused(destination: Path) -> None:
    if (destination / INCOMPLETE).exists():
        raise UsageError(
            f"Another conversion is writing to {destination}, or was killed while it did. "
            f"If none is running, delete {destination / INCOMPLETE} and convert again."
        )
    if destination.exists() and not (destination.is_dir() and not any(destination.iterdir())):
        raise _in_use(destination)


def _in_use(destination: Path) -> UsageError:
    return UsageError(
        f"{destination} exists and is not an empty folder, and shards are never mixed with other "
        f"data. Delete it, or name a new folder such as {destination.parent / 'NAME'}."
    )


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A hidden folder, whose content moves to `destination` if the block succeeds.

    It lies inside the destination, which may be a mount point or have a read-only parent.
    """
    stage = destination / INCOMPLETE
    with ExitStack() as undo:
        for folder in reversed([destination, *destination.parents]):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, folder)
        try:
            # Of two conversions that start together, only one can make this folder.
            stage.mkdir()
        except FileExistsError:
            raise _in_use(destination) from None
        undo.callback(shutil.rmtree, stage, ignore_errors=True)
        if list(destination.iterdir()) != [stage]:
            raise _in_use(destination)
        yield stage
        # The manifest comes last, as readers take it to mean that all shards are there.
        for entry in sorted(stage.iterdir(), key=lambda entry: entry.name == MANIFEST):
            undo.callback(_take_back, destination / entry.name, entry)
            entry.rename(destination / entry.name)
        stage.rmdir()
        undo.pop_all()


def _take_back(published: Path, staged_path: Path) -> None:
    if not staged_path.exists():
        with suppress(OSError):
            published.rename(staged_path)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
