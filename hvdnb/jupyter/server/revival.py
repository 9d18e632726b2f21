"""Starts a stopped cluster again. This runs in the owner's kernel, or in a process of its own."""

import sys
from pathlib import Path

from hvdnb.client import owner, registry
from hvdnb.client.cluster import Cluster
from hvdnb.errors import HvdnbError


def revive(folder: str) -> None:
    """The magics may be on other workers by now, so `%hvd restart` would not do."""
    for cluster in list(owner.clusters):
        if cluster._runner and cluster._runner.connection.record.folder == Path(folder):
            cluster.restart()
            return
    running = registry.running()
    for record in registry.all_records():
        # A cell that was ahead of this request may have started the workers already.
        if record.folder == Path(folder) and not any(other.follows(record) for other in running):
            Cluster(**vars(record.spec) | {"name": record.name}).start().detach()


if __name__ == "__main__":
    try:
        revive(sys.argv[1])
    except HvdnbError as error:
        print(error)
        sys.exit(1)
