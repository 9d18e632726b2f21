"""Runs a job to its end: again after a lost worker, and saving first when it is terminated."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hvdnb.client.cluster import Cluster
from hvdnb.client.job import Job
from hvdnb.client.runner import Unresponsive
from hvdnb.client.session import Session
from hvdnb.config.batch_mode import BATCH_VARIABLE, SAVE_SECONDS
from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import CellError, ClusterError, HvdnbError, Interrupted
from hvdnb.protocol.requests import Interrupt

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_VERDICT_SECONDS = 30.0


class BatchSession(Session):
    """Unwatched jobs: they save when asked to stop, and stuck workers are not replaced."""

    _was_asked_to_stop = False

    def ask_to_stop(self) -> bool:
        """Whether a cell runs. Unlike `interrupt`, this sets no deadline that cuts a save short."""
        runner, self._was_asked_to_stop = self.runner, True
        if not (runner and (job := runner.job) and not job.done.is_set()):
            return False
        runner.connection.send(range(self.size), Interrupt(job.id))
        return True

    def follow(self, debugged_rank: int | None = None) -> Job:
        runner = self.started()
        job = runner.job
        try:
            return runner.follow(self.make_view(), self.notebook_names, debugged_rank)
        except Unresponsive as stuck:  # A notebook would get new workers here.
            raise CellError(f"{stuck}, so the workers were ended.") from None
        except Interrupted:
            if job and not (job.interrupts or self._was_asked_to_stop):
                # The ranks were signalled. If by a scheduler, the coordinator is about to say why.
                give_up_at = time.monotonic() + _VERDICT_SECONDS
                while self.is_running and time.monotonic() < give_up_at:
                    time.sleep(0.1)
                runner.connection.check_alive()
            raise


class BatchCluster(Cluster):
    """Workers that end with their batch job."""

    _session_class = BatchSession
    _session: BatchSession
    has_run = False

    def __init__(self, spec: ClusterSpec) -> None:
        spec = replace(spec, keep=False, idle_timeout=None, env=(*spec.env, f"{BATCH_VARIABLE}=1"))
        super().__init__(**vars(spec))

    def _start(self) -> None:
        super()._start()
        self.has_run = True


class Attempts:
    """The clusters of one batch job, and the signals that end it."""

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._clusters: list[BatchCluster] = []
        self._signal: int | None = None

    def new_cluster(self, spec: ClusterSpec) -> BatchCluster:
        self._clusters.append(BatchCluster(spec))
        return self._clusters[-1]

    def run(self, attempt: Callable[[], None]) -> int:
        """Returns the exit status, or raises what made the last attempt fail."""
        for number in STOP_SIGNALS:
            signal.signal(number, self._terminate)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            self._try_until_done(attempt)
            return 0
        except KeyboardInterrupt:
            pass
        except HvdnbError:
            if not self._signal:
                raise
        finally:
            self._stop_workers()
        ending = signal.Signals(self._signal or signal.SIGINT)
        _say(f"stopped by {ending.name}. A fit with checkpoint= resumes when the job is run again.")
        return 128 + ending

    def _try_until_done(self, attempt: Callable[[], None]) -> None:
        for restarts in range(self._max_restarts + 1):
            try:
                attempt()
                return
            except HvdnbError as error:
                error.notebook_advice = ""
                if self._signal or restarts == self._max_restarts or not self._is_loss(error):
                    raise
                _say(f"{error}\nhvdnb: restart {restarts + 1} of {self._max_restarts}")
            for cluster in self._clusters:
                cluster._stop_workers()  # A job that was queued for serves the next attempt.

    def check_not_terminated(self) -> None:
        """Between cells, for a request that the last one outran or swallowed."""
        if self._signal:
            raise KeyboardInterrupt

    def _is_loss(self, error: HvdnbError) -> bool:
        return (
            isinstance(error, ClusterError)
            and any(cluster.has_run for cluster in self._clusters)
            and not error.reason.is_deliberate
        )

    def _stop_workers(self) -> None:
        signal.alarm(0)
        with suppress(KeyboardInterrupt):
            for cluster in self._clusters:
                cluster.stop()

    def _terminate(self, number: int, _: Any) -> None:
        if self._signal:  # Slurm follows its warning with the real thing.
            return
        self._signal = number
        # The main thread may be holding a lock of the connection.
        threading.Thread(target=self._stop_job, daemon=True).start()
        signal.alarm(int(SAVE_SECONDS) + 10)

    def _stop_job(self) -> None:
        with suppress(HvdnbError):
            if any(cluster._session.ask_to_stop() for cluster in self._clusters):
                return
        os.kill(os.getpid(), signal.SIGALRM)


def _say(text: str) -> None:
    print(f"hvdnb: {text}", file=sys.stderr, flush=True)
