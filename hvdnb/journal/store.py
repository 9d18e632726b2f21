"""One folder's journal: a private file for each cell, which is only ever replaced as a whole."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace
from platformdirs import user_state_path

from hvdnb.errors import UsageError
from hvdnb.journal.run import FORMAT, Run
from hvdnb.protocol import codec
from hvdnb.system.files import write_privately

_FILE_NAME = re.compile(r"([1-9][0-9]{0,17})\.json")


class Unreadable(UsageError):
    """A cell's file is there, but cannot be used."""


class NewerFormat(Unreadable):
    """A later release has written the file, and is the one to read or delete it."""


class Journal:
    """`path` is where the files are. Several processes may read and write them at once."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def of(cls, folder: str | Path) -> "Journal":
        """It lives with the user's state, since a notebook's folder is often shared or in git."""
        digest = hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()
        return cls(user_state_path("hvdnb") / "journal" / digest[:16])

    @classmethod
    def here(cls) -> "Journal":
        try:
            return cls.of(os.getcwd())
        except FileNotFoundError:
            raise UsageError("The working folder has been deleted. Change to another.") from None

    def file(self, id: int) -> Path:
        return self.path / f"{id}.json"

    def ids(self) -> list[int]:
        """The oldest first. Some may have no readable cell."""
        try:
            names = os.listdir(self.path)
        except OSError:
            return []
        return sorted(int(match[1]) for match in map(_FILE_NAME.fullmatch, names) if match)

    def reserve(self) -> int:
        """Takes the next id with an empty file, which needs no lock."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        id = max(self.ids(), default=0)
        while True:
            id += 1
            with suppress(FileExistsError):
                self.file(id).touch(mode=0o600, exist_ok=False)
                return id

    def write(self, run: Run) -> int:
        """Returns the file's size."""
        text = codec.encode(run)
        write_privately(self.file(run.id), text)
        return len(text)

    def read(self, id: int) -> Run | None:
        """None if the id is free, or only reserved."""
        run = self._load(id)
        if run and run.status == "running" and not run.is_watched:
            run = self._load(id)  # Its writer may have saved the end just before it went.
            if run and run.status == "running":
                return replace(run, status="unknown")
        return run

    def latest_first(self, skipped: list[Unreadable]) -> Iterator[Run]:
        """What cannot be read is added to `skipped`."""
        for id in reversed(self.ids()):
            try:
                if run := self.read(id):
                    yield run
            except Unreadable as error:
                skipped.append(error)

    def _load(self, id: int) -> Run | None:
        file = self.file(id)
        try:
            if not (text := file.read_bytes()):
                return None
            fields = json.loads(text)
            if fields["format"] <= FORMAT:
                return replace(msgspec.convert(fields, Run), id=id)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise Unreadable(f"Cell {id} cannot be read ({error}). Check that file.") from None
        except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
            raise Unreadable(f"The entry of cell {id} is damaged. Delete {file}.") from None
        raise NewerFormat(f"Cell {id} was recorded by a newer hvdnb. Upgrade this one to read it.")
