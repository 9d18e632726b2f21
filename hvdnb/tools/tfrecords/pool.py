"""Running the writing processes, none of which outlives the conversion."""

import os
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import contextmanager
from pathlib import Path

from loky import BrokenProcessPool, ProcessPoolExecutor

from hvdnb.errors import HvdnbError
from hvdnb.system.processes import die_with_parent
from hvdnb.tools.tfrecords.shards import Shard, ShardResult

# Each process loads TensorFlow, and a login node has far more cores than memory to spare.
_MOST_DEFAULT_JOBS = 16
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    # A file such as random.py in the working folder must not replace a library.
    "PYTHONSAFEPATH": "1",
}


def default_jobs() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_DEFAULT_JOBS)


def write_shards(shards: Sequence[Shard], jobs: int, record: Callable[[ShardResult], None]) -> None:
    # Of the standard pools, one hangs when a process is killed, and the other cannot kill its own.
    with tempfile.NamedTemporaryFile() as log:
        pool = ProcessPoolExecutor(
            min(jobs, len(shards)), initializer=_prepare, initargs=(log.name,), env=_ENVIRONMENT
        )
        try:
            with _interrupts_postponed():
                futures = [pool.submit(_write, shard) for shard in shards]
            for future in as_completed(futures):
                for result in future.result():
                    record(result)
        except BrokenProcessPool:
            words = Path(log.name).read_text(errors="replace").splitlines()[-3:]
            remedy = "If memory ran out, convert again with fewer --jobs."
            raise HvdnbError("\n".join([f"A writing process has died. {remedy}", *words])) from None
        finally:
            pool.shutdown(kill_workers=True)


@contextmanager
def _interrupts_postponed() -> Iterator[None]:
    """A pool that is interrupted while it starts loses a writer, or cannot shut down."""
    arrived: list[int] = []
    before = {
        number: signal.signal(number, lambda which, _: arrived.append(which))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if callable(signal.getsignal(number))
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])


def _prepare(log: str) -> None:
    """TensorFlow's greetings go to the log."""
    die_with_parent()
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def _write(shard: Shard) -> list[ShardResult]:
    try:
        from hvdnb.tools.tfrecords import writer
    except ImportError as error:
        raise HvdnbError(f"{error}. Check that TensorFlow and Pillow load here.") from None
    return writer.write_shard(shard)
