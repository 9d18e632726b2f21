"""Writes one cell to the journal as it goes on."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from hvdnb.client.diagnosis import diagnose, drift_warnings
from hvdnb.client.job_report import JobReport
from hvdnb.client.merge import Entry
from hvdnb.client.recording.output_tail import OutputTail
from hvdnb.client.redaction import hide_within
from hvdnb.client.sweep.table import as_text, failure_of_all
from hvdnb.client.sweep.trial import Trial
from hvdnb.client.tasks import Task, thinned
from hvdnb.client.view import describe_task
from hvdnb.errors import HvdnbError
from hvdnb.journal.pruning import prune_if_due
from hvdnb.journal.run import (
    HEARTBEAT_SECONDS,
    LARGEST_VALUE,
    Line,
    Run,
    Status,
    TaskResult,
    TrialResult,
)
from hvdnb.journal.store import Journal
from hvdnb.protocol.events import Progress

MOST_TASKS = 50
# Of a sweep: the last trials, and the points of all their curves together.
MOST_TRIALS, _MOST_TRIAL_POINTS = 1000, 20_000
_MOST_TRIAL_VALUES = 12
_LONGEST_TEXT = 64 * 1024
_SAVE_SECONDS = 2.0
# A large entry is saved less often.
_BYTES_A_SECOND = 50_000


class Manner(Struct, frozen=True):
    """How a cell's events become what the journal holds."""

    shown_ranks: list[int]
    merges: bool
    checks_drift: bool
    secrets: list[str]


class Scribe:
    """Any thread may call it. A disk's error is kept in `problem`, and never raised."""

    def __init__(self, journal: Journal, run: Run, manner: Manner) -> None:
        self.journal, self.manner = journal, manner
        self.run = replace(run, source=_shorten(self._hide(run.source)))
        self.problem: OSError | None = None
        self.trials: Callable[[], Sequence[Trial]] = tuple
        self._lock = threading.RLock()
        self._output = OutputTail(manner.shown_ranks)
        self._tasks: dict[int, Task] = {}
        self._dropped_tasks: set[int] = set()
        self._saved_at, self._pause = time.monotonic(), _SAVE_SECONDS
        self._has_news = self._is_closed = False

    def add_output(self, entries: Iterable[Entry]) -> None:
        with self._lock:
            for entry in entries:
                self._output.add(entry)
                self._has_news = True

    def add_progress(self, rank: int, report: Progress) -> None:
        with self._lock:
            if report.task in self._dropped_tasks:
                return
            self._has_news = True
            self._tasks.setdefault(report.task, Task(rank, report)).add(rank, report)
            if len(self._tasks) > MOST_TASKS:
                # The oldest that is over goes, and if possible one without curves.
                tasks = self._tasks
                number = min(tasks, key=lambda n: (not tasks[n].is_done, bool(tasks[n].curves), n))
                del tasks[number]
                self._dropped_tasks.add(number)

    def expect_news(self) -> None:
        self._has_news = True

    def begin(self) -> None:
        self._save()
        if not self.problem:
            prune_if_due(self.journal, self.run.id)

    def end(self, job: JobReport) -> None:
        status, error = _outcome(job)
        with self._lock:
            if status == "finished" and self.manner.checks_drift:
                for warning in drift_warnings(job):
                    self._output.add(Entry("stderr", warning, self.manner.shown_ranks))
            self.close(status=status, error=_shorten(self._hide(error)), writers=[])

    def close(self, **changes: Any) -> None:
        """The last save of this process."""
        with self._lock:
            self.run = replace(self.run, **changes)
            self._save()
            self._is_closed = True

    def save_if_due(self) -> None:
        pause = self._pause if self._has_news else HEARTBEAT_SECONDS
        if time.monotonic() > self._saved_at + pause:
            self._save()

    def _save(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._saved_at, self._has_news = time.monotonic(), False
            try:
                if not self.run.id:
                    self.run = replace(self.run, id=self.journal.reserve())
                size = self.journal.write(self._snapshot())
                self._pause = min(HEARTBEAT_SECONDS, max(_SAVE_SECONDS, size / _BYTES_A_SECOND))
            except OSError as error:
                self.problem = error

    def _snapshot(self) -> Run:
        output = [
            replace(item, text=_shorten(self._hide(item.text)))
            if isinstance(item, Line)
            else replace(item, data=self._hide(item.data), metadata=self._hide(item.metadata))
            for item in self._output.items()
        ]
        if dropped := len(self._dropped_tasks):
            notice = f"[the journal leaves out {dropped} of the fits, evaluations and loops]"
            output.append(Line("stderr", "", notice))
        tasks = [self._result(self._tasks[number]) for number in sorted(self._tasks)]
        seconds = max(0.0, time.time() - self.run.started)
        trials = self._trial_results()
        return replace(self.run, seconds=seconds, output=output, tasks=tasks, trials=trials)

    def _trial_results(self) -> list[TrialResult]:
        trials = [trial for trial in self.trials() if trial.status != "waiting"][-MOST_TRIALS:]
        results = []
        for trial in trials:
            last = self._result(trial.task) if trial.task else TaskResult("", "", {}, "step", {})
            curves = _first_few(last.curves)
            most = max(2, _MOST_TRIAL_POINTS // (len(trials) * max(1, len(curves))))
            results.append(
                TrialResult(
                    number=trial.number,
                    params=self._hide({k: as_text(v) for k, v in _first_few(trial.params).items()}),
                    status=trial.status,
                    outcome=self._hide(trial.outcome),
                    metrics=_first_few(last.metrics),
                    axis=last.axis,
                    curves={name: thinned(points, most) for name, points in curves.items()},
                )
            )
        return results

    def _result(self, task: Task) -> TaskResult:
        values = {self._hide(name): float(text) for name, text in task.lead.metrics.items()}
        curves = {
            self._hide(name): [
                (x, y) for x, y in curve.points if x >= 0 and abs(y) <= LARGEST_VALUE
            ]
            for name, curve in task.curves.items()
        }
        return TaskResult(
            title=self._hide(task.lead.title),
            summary=self._hide(describe_task(task)),
            metrics={name: v if math.isfinite(v) else None for name, v in values.items()},
            axis="epoch" if task.counts_epochs else "step",
            curves={name: points for name, points in curves.items() if points},
        )

    def _hide(self, value: Any) -> Any:
        return hide_within(value, self.manner.secrets)


def _first_few(values: dict[str, Any]) -> dict[str, Any]:
    return dict(list(values.items())[:_MOST_TRIAL_VALUES])


def _outcome(job: JobReport) -> tuple[Status, str]:
    error = diagnose(job)
    cause = error.cause if isinstance(error, HvdnbError) else ""
    if loss := job.loss.cause if job.loss else job.unresponsive:
        return "lost", f"{cause}\n\n{loss}".lstrip()
    if cause := cause or failure_of_all(job.trials):
        return "failed", cause
    return "stopped" if error else "finished", ""


def _shorten(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]}\n[the journal leaves out the middle]\n{text[-half:]}"
