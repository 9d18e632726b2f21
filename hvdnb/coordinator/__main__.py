"""`python -m hvdnb.coordinator FOLDER`, with a `ClusterRequest` as JSON on standard input."""

import os
import sys
from pathlib import Path

from hvdnb.coordinator.allocation import Allocation, write_output_to
from hvdnb.coordinator.state import ClusterRequest
from hvdnb.errors import HvdnbError
from hvdnb.protocol import codec
from hvdnb.protocol.endings import Ending
from hvdnb.system.processes import ProcessId


def main() -> None:
    folder = Path(sys.argv[1])
    request: ClusterRequest = codec.decode(sys.stdin.read(), ClusterRequest)
    if child := os.fork():
        # Leaving the kernel's tree spares the coordinator when that tree is killed as a whole.
        print(codec.encode(ProcessId.of(child)))
        return
    write_output_to(folder)
    try:
        allocation = Allocation(folder, request)
    except HvdnbError as error:
        Ending.of(error).write(folder)
        return
    allocation.run()


if __name__ == "__main__":
    main()
