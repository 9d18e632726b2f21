"""Listens to a kept cluster, and writes a cell's entry once its kernel has gone or detached."""

import queue
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hvdnb.client.connection import Connection
from hvdnb.client.job_report import JobReport
from hvdnb.client.merge import Merger
from hvdnb.client.recording.handover import Handover
from hvdnb.client.recording.scribe import Scribe
from hvdnb.client.registry import Record
from hvdnb.errors import ClusterError
from hvdnb.journal.store import Journal, Unreadable
from hvdnb.protocol.events import Event, Output, Progress

_TICK_SECONDS = 0.1


class _Cell:
    """Followed from its start, since its kernel may go at any time."""

    def __init__(self, record: Record, handover: Handover, size: int) -> None:
        self.job = handover.job
        self.report = JobReport(handover.run.ranks)
        self._record, self._size, self._kernel = record, size, handover.kernel
        self._merger = Merger(handover.manner.shown_ranks, handover.manner.merges)
        self._scribe = Scribe(Journal(Path(handover.journal)), handover.run, handover.manner)
        self._is_ours = False

    def add(self, rank: int, event: Event) -> None:
        self.report.add(rank, event)
        if isinstance(event, Progress):
            self._scribe.add_progress(rank, event)
        elif isinstance(event, Output):
            for kind, text in event.items:
                self._merger.add(rank, kind, text, time.monotonic())

    def write_if_due(self) -> bool:
        """Returns whether the entry has its end."""
        is_over = bool(self.report.loss) or len(self.report.finished) == self._size
        self._scribe.add_output(self._merger.take(float("inf") if is_over else time.monotonic()))
        self._is_ours = self._is_ours or self._has_kernel_left()
        if is_over and self._has_kernel_ended_it():
            return True
        if self._is_ours and is_over:
            self._scribe.end(self.report)
            return True
        if self._is_ours:
            self._scribe.save_if_due()
        return False

    def _has_kernel_left(self) -> bool:
        if not (self._kernel and self._kernel.is_alive()):
            return True
        latest = Handover.read(self._record.folder)
        if latest and latest.job == self.job and latest.kernel is None:
            self._scribe.run = latest.run
            return True
        return False

    def _has_kernel_ended_it(self) -> bool:
        with suppress(Unreadable):
            run = self._scribe.journal.read(self._scribe.run.id)
            return run is not None and run.status not in ("running", "unknown")
        return False


def record_cells(record: Record, patience: float, when_listening: Callable[[], None]) -> None:
    """Returns when the workers have ended."""
    inbox: queue.SimpleQueue[tuple[str, int, Event]] = queue.SimpleQueue()
    connection = Connection(record, lambda _: None, patience)
    connection.listener = lambda job, rank, event: inbox.put((job, rank, event))
    when_listening()
    cell: _Cell | None = None
    last_job, check_at = "", 0.0
    try:
        while True:
            with suppress(queue.Empty):
                job, rank, event = inbox.get(timeout=_TICK_SECONDS)
                if job != last_job:
                    last_job, handover = job, Handover.read(record.folder)
                    if handover and handover.job == job and not (cell and cell.job == job):
                        if cell:
                            cell.write_if_due()
                        cell = _Cell(record, handover, connection.size)
                if cell and cell.job == job:
                    cell.add(rank, event)
            if time.monotonic() > check_at:
                check_at = time.monotonic() + _TICK_SECONDS
                if cell and cell.write_if_due():
                    cell = None
                if inbox.empty():  # The last words before a death belong in the entry.
                    connection.check_alive()
    except ClusterError as error:
        if cell:
            cell.report.loss = error
            cell.write_if_due()
    finally:
        connection.close()
