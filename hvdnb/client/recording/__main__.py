"""`python -m hvdnb.client.recording FOLDER SECONDS`: the recorder of a kept cluster.

It closes its standard output once it is listening.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

from hvdnb.errors import ClusterError
from hvdnb.protocol import codec
from hvdnb.protocol.cluster_folder import RECORDER_FILE
from hvdnb.system.files import write_privately
from hvdnb.system.processes import ProcessId


def main() -> None:
    folder, patience = Path(sys.argv[1]), float(sys.argv[2])
    if child := os.fork():  # Like the coordinator, it leaves the kernel's tree.
        write_privately(folder / RECORDER_FILE, codec.encode(ProcessId.of(child)))
        return
    # These take a second to load, for which the kernel need not wait.
    from hvdnb.client import registry
    from hvdnb.client.recording.recorder import record_cells

    def close_output() -> None:
        os.dup2(2, 1)

    if record := registry.load(folder):
        with suppress(ClusterError):  # The start has failed, and the kernel says why.
            record_cells(record, patience, close_output)


if __name__ == "__main__":
    main()
