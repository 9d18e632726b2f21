"""A sweep as one job of the notebook. On the workers, each trial is a job of its own group."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from hvdnb.client import transfer
from hvdnb.client.connection import Connection
from hvdnb.client.deadline import Deadline
from hvdnb.client.diagnosis import diagnose, drift_warnings
from hvdnb.client.job import Job
from hvdnb.client.job_report import JobReport
from hvdnb.client.merge import Entry, Merger
from hvdnb.client.sweep.search import Search
from hvdnb.client.sweep.trial import Trial
from hvdnb.config.values import name_ranks
from hvdnb.errors import HvdnbError, UsageError
from hvdnb.protocol.events import Asking, Event, Failed, Output, Stalled, TrialEnded
from hvdnb.protocol.requests import Answer, Interrupt, RunTrial, StayAwake

if TYPE_CHECKING:
    from hvdnb.client.recording.scribe import Scribe


class _Running:
    def __init__(self, trial: Trial, job: str, ranks: list[int]) -> None:
        self.trial, self.job, self.ranks = trial, job, ranks
        self.began = time.monotonic()
        self.merger = Merger(ranks)
        self.deadline: Deadline | None = None
        self.is_pruned = False
        trial.status, trial.report = "running", JobReport(ranks)


class SweepJob(Job):
    """`fields` are those that all its requests share."""

    def __init__(
        self,
        connection: Connection,
        fields: dict[str, Any],
        search: Search,
        groups: list[list[int]],
        scribe: "Scribe",
    ) -> None:
        ranks = [rank for group in groups for rank in group]
        super().__init__(connection, fields["job"], ranks, scribe=scribe)
        self._fields, self._search = fields, search
        self._free = list(groups)
        # By the group's first rank.
        self._running: dict[int, _Running] = {}
        self._first_ranks = {rank: group[0] for group in groups for rank in group}
        # The first trial that failed with each error.
        self._errors: dict[str, int] = {}
        # The first trial that wrote each file. None once a second has, and that was said.
        self._writers: dict[str, int | None] = {}
        # What the search has raised, such as an error of Optuna's storage.
        self.search_error: Exception | None = None
        self.trials = search.trials
        scribe.trials = lambda: self.trials

    def rebuild(self, trial: Trial) -> None:
        parts, trial.parts = trial.parts, []
        try:
            if parts:
                trial.result = transfer.rebuild(self._connection, parts)["the result"]
        except UsageError as error:
            self._fail(trial, str(error))

    def _hear(self, job: str, rank: int, event: Event) -> None:
        super()._hear(job.partition("/")[0], rank, event)

    def _goes_on(self) -> bool:
        while self._free and not (self.interrupts or self.search_error or self._is_rescuing):
            try:
                trial = self._search.next_trial()
            except Exception as error:
                trial, self.search_error = None, error
            if trial is None:
                break
            self.trials = self._search.trials
            self._begin(trial, self._free.pop(0))
        return bool(self._running) or self._is_rescuing

    def _begin(self, trial: Trial, ranks: list[int]) -> None:
        running = _Running(trial, f"{self.id}/{trial.number}", ranks)
        with self._lock:
            self._running[ranks[0]] = running
        fields: dict[str, Any] = self._fields | {"job": running.job}
        request = RunTrial(
            **fields,
            ranks=ranks,
            sizes=None,
            number=trial.number,
            params=self._search.packed_params(trial),
            folder=trial.folder,
        )
        unanswered = [reply for reply in self.replies if not reply.done() or reply.exception()]
        self.replies = unanswered + self._connection.send(ranks, request)

    def _apply(self, rank: int, event: Event) -> None:
        running = self._running.get(self._first_ranks[rank])
        if running is None:
            return
        trial = running.trial
        trial.report.add(rank, event)
        match event:
            case Output():
                with self._lock:
                    for kind, text in event.items:
                        running.merger.add(rank, kind, text, time.monotonic())
                        if kind in ("stdout", "stderr"):
                            self._transcripts.add(rank, text)
            case Asking() if event.serial != self._last_questions.get(rank):
                self._last_questions[rank] = event.serial
                answer = self._search.answer(trial, event.prompt)
                self._connection.send([rank], Answer(event.serial, answer))
            case Failed() | Stalled():
                running.deadline = running.deadline or Deadline(self._connection, running.ranks)
            case TrialEnded():
                trial.history = {k: list(map(float, v)) for k, v in event.history.items()}
                trial.value, running.is_pruned = event.value, event.is_pruned
                self._note_files(trial, event.files)
        if len(trial.report.finished) == len(running.ranks):
            self._conclude(running)

    def _note_files(self, trial: Trial, files: list[str]) -> None:
        for file in files:
            if (other := self._writers.setdefault(file, trial.number)) not in (None, trial.number):
                self._writers[file] = None
                self._say(
                    trial,
                    f"hvdnb: trial {other} has written {file} too, so one may have replaced or "
                    "loaded the other's. Put the swept values into the path.",
                )

    def _conclude(self, running: _Running) -> None:
        trial, report = running.trial, running.trial.report
        trial.seconds = time.monotonic() - running.began
        with self._lock:
            self._take_output_of(running, is_over=True)
            del self._running[running.ranks[0]]
        if report.was_interrupted and not self.interrupts:  # By the sidebar, or by a rescue.
            self._state_at = 0
            self._look_for_rescue()
            if not self._is_rescuing:
                self._send_interrupt()
        error = diagnose(report) if report.failures or report.stalls else None
        if isinstance(error, HvdnbError):
            self._fail(trial, error.cause)
        elif error:
            trial.status = "stopped"
        else:
            trial.status = "pruned" if running.is_pruned else "finished"
            self._fetch_result(trial, running.ranks[0])
            for warning in drift_warnings(report) if self.checks_drift else ():
                self._say(trial, warning)
        self._tell_search(trial)
        self._free.append(running.ranks)

    def _fetch_result(self, trial: Trial, rank: int) -> None:
        try:
            trial.parts = transfer.download(
                self._connection, rank, trial.report.finished[rank].parts
            )
        except UsageError as error:
            self._fail(trial, str(error))
        if self._search.needs_results:  # Otherwise later, so that no group waits for that.
            self.rebuild(trial)

    def _tell_search(self, trial: Trial) -> None:
        status = trial.status
        try:
            self._search.tell(trial)
        except Exception as error:
            self.search_error = error
        if trial.error and trial.status != status:
            self._fail(trial, trial.error)

    def _fail(self, trial: Trial, error: str) -> None:
        trial.status, trial.error = "failed", error
        first = self._errors.setdefault(error.partition("failed:\n")[2] or error, trial.number)
        self._say(trial, error if first == trial.number else f"failed as trial {first} did.")

    def _say(self, trial: Trial, text: str) -> None:
        with self._lock:
            self._pass_on([Entry("stderr", text, self.ranks, f"trial {trial.number}")])

    def _merge(self, is_over: bool) -> None:
        with self._lock:
            for running in self._running.values():
                self._take_output_of(running, is_over)

    def _take_output_of(self, running: _Running, is_over: bool) -> None:
        """With the lock."""
        entries = running.merger.take(float("inf") if is_over else time.monotonic())
        notices = running.trial.report.losses.take_notices(is_over)
        for entry in [*entries, *(Entry("stderr", text, running.ranks) for text in notices)]:
            origin = f"trial {running.trial.number}"
            if entry.ranks != running.ranks:
                origin += f", {name_ranks(entry.ranks)}"
            if entry.kind != "clear_output":  # It would clear the other trials' too.
                self._pass_on([entry._replace(origin=origin)])

    def _interrupt_ranks(self) -> None:
        for running in self._running.values():
            self._connection.send(running.ranks, Interrupt(running.job))

    def _check(self) -> None:
        if self.scribe:
            self.scribe.expect_news()
        super()._check()
        if self._connection.record.spec.idle_timeout and 0 not in self._running:
            self._connection.send([0], StayAwake())
        for running in self._running.values():
            if running.deadline and not (self._deadline or self._is_rescuing):
                self._tell(running.deadline.check())
                self.unresponsive = self.unresponsive or running.deadline.missed

    def _end(self) -> None:
        loss = self.loss.cause if self.loss else self.unresponsive
        for trial in self.trials:
            if trial.status in ("waiting", "running"):
                was_running, trial.status = trial.status == "running", "stopped"
                trial.error = loss if was_running else None
                with suppress(Exception):  # Else the study would count it as running for ever.
                    self._search.tell(trial)
        super()._end()
