"""Takes a rank through one job. Cells, `hvdnb run` and exported scripts all go through here."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from hvdnb.protocol.events import Failed, Finished
from hvdnb.protocol.requests import Timeline
from hvdnb.system.logs import log
from hvdnb.worker import stacks
from hvdnb.worker.context import Worker
from hvdnb.worker.supervisor import JobState


class JobRunner:
    """`before_failure` is told of an error just before the `Failed` event goes out."""

    def __init__(
        self, worker: Worker, before_failure: Callable[[BaseException, Failed], None] | None = None
    ) -> None:
        self._worker = worker
        self._before_failure = before_failure
        # Of the last job, if that was recorded.
        self.timeline: Timeline | None = None

    @contextmanager
    def running(self, job: JobState, is_recorded: bool = False) -> Iterator[None]:
        """The block is this rank's share of the job, and what it raises becomes an event.

        All ranks enter together, and leave once all have ended the job.
        """
        worker, supervisor = self._worker, self._worker.supervisor
        worker.reset()
        supervisor.begin(job)
        supervisor.begin_counting()
        worker.recording = supervisor.record() if is_recorded else None
        failed = False
        try:
            yield
        except BaseException as error:
            failed = True
            worker.backend.recover(error)
            log.info("job %s raised %s", job.id, type(error).__name__)
            failure = stacks.describe_failure(error, job.released, job.got_keyboard_interrupt)
            if lost := worker.explain_lost(failure.undefined_name or ""):
                failure = replace(failure, report=f"{failure.report}\n{lost}")
            if self._before_failure:
                self._before_failure(error, failure)
            worker.publish(failure)
        code_ended = time.monotonic_ns()
        worker.finish(failed)
        self.timeline = worker.recording.finish(code_ended) if worker.recording else None
        worker.recording = None

    def finished(self, result_sizes: list[int]) -> Finished:
        """The last job's last event."""
        return Finished(self._worker.supervisor.job.interrupted, result_sizes, self._worker.fitted)
