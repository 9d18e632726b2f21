"""Brings a worker's main thread to rest, so that its variables can be read from another."""

import signal
import time
from collections.abc import Callable

from hvdnb.worker import stacks
from hvdnb.worker.stall_detector import Phase
from hvdnb.worker.supervisor import Supervisor

_POLL_SECONDS = 0.1
_PENDING_SECONDS = 0.8
# A loop with collectives soon comes to one, and waits there for the dead rank.
_INTERRUPT_SECONDS, _TRAINING_INTERRUPT_SECONDS = 1.0, 10.0
# After the interrupt. A raw MPI call never returns, and changes nothing more either.
_LAST_SECONDS, _LAST_TENSORFLOW_SECONDS = 1.0, 60.0


def halt(supervisor: Supervisor, on_progress: Callable[[], None]) -> None:
    job = supervisor.job
    job.interrupts += 1  # A progress loop then waits between two steps, as a fit does anyway.

    def comes_to_rest(seconds: float, while_computing: float) -> bool:
        began = pending_since = time.monotonic()
        pending = None
        while job.phase == Phase.RUNNING:
            time.sleep(_POLL_SECONDS)
            on_progress()
            now, earlier, pending = time.monotonic(), pending, supervisor.pending_collectives()
            if pending is None or pending != earlier:
                pending_since = now
            # No update begins while one of its step's collectives is pending.
            if supervisor.waits_for_peers() or now > pending_since + _PENDING_SECONDS:
                break
            if now > began + (while_computing if stacks.in_tensorflow() else seconds):
                return False
        return True

    if job.training and comes_to_rest(_TRAINING_INTERRUPT_SECONDS, _LAST_TENSORFLOW_SECONDS):
        return
    if not comes_to_rest(_INTERRUPT_SECONDS, _INTERRUPT_SECONDS):
        job.interrupts += 1
        signal.pthread_kill(stacks.MAIN_THREAD, signal.SIGINT)
        comes_to_rest(_LAST_SECONDS, _LAST_TENSORFLOW_SECONDS)
