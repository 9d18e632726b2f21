"""Starts the recorder of a kept cluster, side by side with its workers."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hvdnb.client.registry import Record
from hvdnb.coordinator.state import LAUNCH_LOG
from hvdnb.system.processes import python_command


@contextmanager
def starting_recorder(record: Record, patience: float) -> Iterator[None]:
    """The block ends once the recorder listens, so that it hears all of the first cell."""
    if not record.spec.keep:
        yield
        return
    log = record.folder / LAUNCH_LOG
    with log.open("ab") as errors:
        parent = subprocess.Popen(
            python_command("hvdnb.client.recording", record.folder, patience),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        )
    with parent:
        yield
        parent.communicate()
    if not record.recorder():
        print(
            "hvdnb: the recorder has not started, so if the kernel ends during a cell, %hvd "
            f"history misses the rest of it. See {log}",
            file=sys.stderr,
        )
