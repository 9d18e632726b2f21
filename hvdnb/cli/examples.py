"""`hvdnb examples`"""

import argparse
import os
import shlex
from pathlib import Path

from hvdnb.errors import HvdnbError, UsageError
from hvdnb.tools import lessons


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="is created; no file in it is replaced")


def run(arguments: argparse.Namespace) -> int:
    source, folder = lessons.installed_folder(), Path(arguments.folder).expanduser()
    names = lessons.lesson_files(source)
    if not names:
        raise HvdnbError("This hvdnb was built without its notebooks folder. Install it anew.")
    try:
        kept = [str(name) for name in names if not _provide(source / name, folder / name)]
    except OSError as error:
        raise UsageError(
            f"{error.filename or folder} cannot be written ({error.strerror}). "
            "Name a folder of yours."
        ) from None
    if kept:
        print(f"Kept, since yours differ: {', '.join(kept)}. For a fresh copy, rename yours first.")
    print(f"The lessons are in {folder}. Open them with: jupyter lab {shlex.quote(str(folder))}")
    return 0


def _provide(original: Path, copy: Path) -> bool:
    """Whether `copy` now equals the original. It never takes over a read-only mode."""
    content = original.read_bytes()
    if os.path.lexists(copy):
        return copy.is_file() and copy.read_bytes() == content
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        copy.write_bytes(content)
    except BaseException:
        copy.unlink(missing_ok=True)  # A torn one would pass for the user's own.
        raise
    return True
