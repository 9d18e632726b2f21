"""`python -m hvdnb.coordinator FOLDER`, with a `ClusterRequest` as JSON on standard input."""

import os
import sys
from pathlib import Path

from hvdnb.coordinator.coordinator import Coordinator
from hvdnb.coordinator.state import LAUNCH_LOG, ClusterRequest
from hvdnb.protocol import codec
from hvdnb.system.logs import log_to_folder
from hvdnb.system.processes import ProcessId


def main() -> None:
    folder = Path(sys.argv[1])
    request: ClusterRequest = codec.decode(sys.stdin.read(), ClusterRequest)
    if child := os.fork():
        # Leaving the kernel's tree spares the coordinator when that tree is killed as a whole.
        print(codec.encode(ProcessId.of(child)))
        return
    with open(folder / LAUNCH_LOG, "ab", buffering=0) as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    log_to_folder(folder, "coordinator")
    Coordinator(folder, request.spec, request.owner).run()


if __name__ == "__main__":
    main()
