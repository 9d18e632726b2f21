"""The files in a cluster's folder."""

import os
from pathlib import Path

# It holds the keys, and goes when the cluster ends.
KEY_FOLDER = "ipython"


def write_privately(path: Path, text: str) -> None:
    """The file appears whole, and only its owner can read it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.new")
    draft.touch(mode=0o600)
    draft.write_text(text, errors="replace")
    draft.replace(path)


def profile_option(folder: Path) -> str:
    """Points ipyparallel at the folder by an alias, since IPython expands any $ in a path."""
    (folder / KEY_FOLDER).mkdir(mode=0o700, exist_ok=True)
    return f"--profile-dir=/proc/self/fd/{os.open(folder / KEY_FOLDER, os.O_RDONLY)}"
