"""The stored format: what a converted folder holds besides its shards."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from hvdnb.errors import UsageError

VERSION = 1
MANIFEST = "tfrecords.json"
CLASSES = "classes.txt"
SKIPPED = "skipped.txt"
INCOMPLETE = ".incomplete"
# The two features that readers need.
IMAGE_KEY = "image/encoded"
LABEL_KEY = "image/class/label"


@dataclass(frozen=True)
class Manifest:
    """The file that lists a converted folder's shards and classes."""

    seed: int
    # A class's label is its place in this list.
    classes: list[str]
    # The number of records by file name.
    shards: dict[str, int]

    def write(self, folder: Path) -> None:
        text = json.dumps({"version": VERSION, **asdict(self)}, indent=1)
        (folder / MANIFEST).write_text(f"{text}\n")
        write_lines(folder / CLASSES, self.classes)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            stored = json.loads(path.read_text())
            if stored["version"] == VERSION:
                return cls(stored["seed"], list(stored["classes"]), dict(stored["shards"]))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path} is damaged ({error}). Convert the images again.") from None
        raise UsageError(
            f"{path} has format version {stored['version']}, and this hvdnb reads {VERSION}. "
            "Upgrade hvdnb, or convert the images again."
        )


def is_converted(folder: Path) -> bool:
    try:
        return (folder / MANIFEST).is_file()
    except PermissionError:
        return False


def write_lines(path: Path, lines: Sequence[str]) -> None:
    # File names need not be valid UTF-8.
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8", "surrogateescape")
