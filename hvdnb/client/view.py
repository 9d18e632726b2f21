"""Shows a job as text. The notebook's view adds displays and a widget."""

import json
import sys
import time
from typing import Any

from hvdnb.client.job import Job
from hvdnb.client.job_report import JobReport
from hvdnb.client.merge import Entry
from hvdnb.client.sweep.table import count_trials, trial_table
from hvdnb.client.tasks import Task
from hvdnb.config.values import format_duration, format_table, name_ranks
from hvdnb.protocol.events import Progress

_PROGRESS_SECONDS = 10.0


def describe_position(report: Progress) -> list[str]:
    """The epoch, if there are several, and the step."""
    parts = [f"step {report.step}" + (f"/{report.steps}" if report.steps else "")]
    if report.epochs or report.epoch > 1:
        parts.insert(0, f"epoch {report.epoch}" + (f"/{report.epochs}" if report.epochs else ""))
    return parts


def describe_speed(task: Task, is_running: bool) -> list[str]:
    parts = []
    if rate := task.samples_per_second:
        parts.append(f"{rate:,.0f} samples/s")
    elif task.lead.step_seconds:
        parts.append(f"{1 / task.lead.step_seconds:,.1f} steps/s")
    if is_running and (left := task.seconds_left) is not None:
        parts.append(f"{format_duration(left)} left")
    return parts


def describe_task(task: Task, is_running: bool = False) -> str:
    metrics = [f"{name} {value}" for name, value in task.lead.metrics.items()]
    return "  ".join(
        [
            task.lead.title,
            *describe_position(task.lead),
            *metrics,
            *describe_speed(task, is_running),
            *([f"({task.lead.data})"] if task.lead.data else []),
        ]
    )


class TextView:
    """Prints a start's stages, and a job's output and progress."""

    def __init__(self) -> None:
        self._unfinished = ""
        self._progress_at = time.monotonic()
        self._shown_reports: dict[int, Progress] = {}
        self._stage = ""
        self._waited_for: list[int] = []

    def show_setup(self, stage: str, fraction: float | None) -> None:
        if stage != self._stage:
            self._stage = stage
            print(f"hvdnb: {stage}", file=sys.stderr, flush=True)

    def end_setup(self) -> None:
        """Text needs no clearing away."""

    def show_background(self, job: Job) -> None:
        """Text cannot change in place, so the job shows when it is waited for."""

    def refresh(self, job: Job, final: bool = False) -> None:
        self.show_output(job, is_whole=final)
        self.show_progress(job, final)

    def show_output(self, job: Job, is_whole: bool) -> None:
        entries = job.take_output(holds_back=not is_whole)
        unfinished = None if is_whole else job.unfinished_line()
        line = unfinished.label(job.shown_ranks) + unfinished.text if unfinished else ""
        if self._unfinished and (entries or len(line) < len(self._unfinished)):
            sys.stdout.write("\r" + " " * len(self._unfinished) + "\r")
            self._unfinished = ""
        for entry in entries:
            self._show_entry(job, entry)
        if line != self._unfinished:
            sys.stdout.write("\r" + line)
            sys.stdout.flush()
            self._unfinished = line
        if entries:
            sys.stdout.flush()
            sys.stderr.flush()

    def show_progress(self, job: Job, final: bool) -> None:
        self.print_progress(job, final)
        if job.trials and final:
            print(format_table(trial_table(job.trials)), flush=True)
        elif job.trials and time.monotonic() > self._progress_at + _PROGRESS_SECONDS:
            self._progress_at = time.monotonic()
            print(f"hvdnb: {count_trials(job.trials)}", file=sys.stderr, flush=True)

    def print_progress(self, job: JobReport, final: bool) -> None:
        if job.waited_for != self._waited_for:
            self._waited_for = job.waited_for
            if job.waited_for and not job.questions:
                print(f"hvdnb: waiting for {name_ranks(job.waited_for)}", file=sys.stderr)
        due = time.monotonic() > self._progress_at + _PROGRESS_SECONDS
        for number, task in job.tasks.items():
            # A loop is done after each epoch, and is named again only when it is due.
            shown = self._shown_reports.get(number)
            is_news = task.is_done and not (shown and shown.done)
            if shown is not task.lead and (due or is_news or (final and task.is_done)):
                self._progress_at, self._shown_reports[number] = time.monotonic(), task.lead
                print(describe_task(task, not final), file=sys.stderr, flush=True)

    def show_display(self, label: str, kind: str, content: dict[str, Any]) -> None:
        if text := content.get("data", {}).get("text/plain"):
            print(label + text)

    def _show_entry(self, job: Job, entry: Entry) -> None:
        label = entry.label(job.shown_ranks)
        if entry.kind in ("stdout", "stderr"):
            getattr(sys, entry.kind).write(f"{label}{entry.text}\n")
        else:
            self.show_display(label, entry.kind, json.loads(entry.text))
