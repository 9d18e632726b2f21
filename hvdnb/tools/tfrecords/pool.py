"""Running the writing processes, none of which outlives the conversion.

The standard pools do not do: one hangs when a process is killed, the other cannot kill its own.
"""

import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing import Pipe
from multiprocessing.connection import wait

from hvdnb.errors import HvdnbError
from hvdnb.tools.tfrecords.shards import Shard, ShardResult

# Each process loads TensorFlow, and a login node has far more cores than memory to spare.
_MOST_DEFAULT_JOBS = 16
_ONE_CORE_NO_GPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
}


class _Writer:
    def __init__(self, cleanup: ExitStack) -> None:
        self.connection, theirs = Pipe()
        cleanup.enter_context(self.connection)
        self._log = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hvdnb.tools.tfrecords.writer", str(theirs.fileno())],
                env=os.environ | _ONE_CORE_NO_GPU | {"PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
            cleanup.callback(self.stop)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def failure(self) -> HvdnbError:
        status = self._process.wait()
        if status < 0:
            return HvdnbError(
                f"A writing process was ended by signal {-status}. "
                "If memory ran out, convert again with fewer --jobs."
            )
        self._log.seek(0)
        ending = "\n".join(self._log.read().decode(errors="replace").splitlines()[-5:])
        return HvdnbError(
            f"A writing process failed. Check that TensorFlow and Pillow load here.\n{ending}"
        )


def default_jobs() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_DEFAULT_JOBS)


def write_shards(shards: Sequence[Shard], jobs: int, record: Callable[[ShardResult], None]) -> None:
    waiting = deque(shards)
    with ExitStack() as cleanup:
        writers = [_Writer(cleanup) for _ in range(min(jobs, len(shards)))]
        busy = {writer.connection: writer for writer in writers}
        while busy:
            ready = wait(list(busy))
            for writer in [each for each in busy.values() if each.connection in ready]:
                if not _attend(writer, waiting, record):
                    del busy[writer.connection]


def _attend(writer: _Writer, waiting: deque[Shard], record: Callable[[ShardResult], None]) -> bool:
    """Handles one message, and tells whether the writer still has work."""
    try:
        message = writer.connection.recv()
        if message is None and waiting:
            writer.connection.send(waiting.popleft())
            return True
    except (EOFError, ConnectionError):
        raise writer.failure() from None
    if isinstance(message, HvdnbError):
        raise message
    if message is not None:
        record(message)
    return message is not None
