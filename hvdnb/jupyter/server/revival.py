"""Starts a stopped cluster again. This runs in the owner's kernel, or in a process of its own."""

import os
import sys
from pathlib import Path

from hvdnb.client import owner, registry
from hvdnb.client.cluster import Cluster
from hvdnb.client.registry import Record
from hvdnb.errors import ClusterError, HvdnbError
from hvdnb.jupyter import magics
from hvdnb.system.processes import ProcessId


def revive(folder: str) -> None:
    """The magics may be on other workers by now, so `%hvd restart` would not do."""
    for cluster in list(owner.clusters):
        if cluster._session.runner and cluster._record.folder == Path(folder):
            cluster.restart()
            return
    for record in registry.all_records():
        if record.folder == Path(folder):
            _revive_unheld(record)


def _revive_unheld(record: Record) -> None:
    """Cells that were ahead of the request may have restarted, replaced or stopped the workers."""
    if any(other.follows(record) for other in registry.running()):
        return
    if not record.spec.keep or _was_stopped_by_magic(record) or _has_started_others(record):
        record.stop()  # Its hosts may have been kept for this restart.
        raise ClusterError("The notebook has stopped or left these workers, so none were started.")
    Cluster(**vars(record.spec) | {"name": record.name}).start().detach()


def _was_stopped_by_magic(record: Record) -> bool:
    try:
        cluster = magics.current()
    except ClusterError:
        return False
    return not cluster.running and record.has_options(cluster._spec)


def _has_started_others(record: Record) -> bool:
    later = [other for other in registry.all_records() if other.started > record.ended_at()]
    starters = filter(None, map(owner.Owner.read, later))
    return any(starter.process == ProcessId.of(os.getpid()) for starter in starters)


if __name__ == "__main__":
    try:
        revive(sys.argv[1])
    except HvdnbError as error:
        print(error)
        sys.exit(1)
