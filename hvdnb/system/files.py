"""Files that appear whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def appearing_whole(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which becomes `path` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        draft.replace(path)


def write_privately(path: Path, text: str) -> None:
    """Only the file's owner can read it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with appearing_whole(path) as draft:
        draft.touch(mode=0o600)
        draft.write_text(text, errors="replace")


def read_end(path: Path, size: int) -> tuple[str, bool]:
    """A log's last `size` bytes, and whether there is more. A missing log is empty."""
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, path.stat().st_size - size))
            return file.read(size).decode(errors="replace"), start > 0
    except FileNotFoundError:
        return "", False
