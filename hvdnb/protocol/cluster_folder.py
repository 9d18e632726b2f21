"""The files in a cluster's folder."""

import os
from pathlib import Path

# It holds the keys, and goes when the cluster ends.
KEY_FOLDER = "ipython"
# Of a kept cluster: the id and start time of its recorder process.
RECORDER_FILE = "recorder.json"
# Locked by the notebook whose job runs. It is there once the workers could be given one.
TURN_FILE = "turn.lock"
# The variables that were saved from its workers.
RESCUE_FOLDER = "rescue"


def profile_option(folder: Path) -> str:
    """Points ipyparallel at the folder by an alias, since IPython expands any $ in a path."""
    (folder / KEY_FOLDER).mkdir(mode=0o700, exist_ok=True)
    return f"--profile-dir=/proc/self/fd/{os.open(folder / KEY_FOLDER, os.O_RDONLY)}"
