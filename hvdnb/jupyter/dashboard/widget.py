"""The live widget. Python renders it; the browser adds the button and the tabs."""

import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from hvdnb.agent.usage import Usage
from hvdnb.client.diagnosis import group_ranks
from hvdnb.client.job import Job
from hvdnb.jupyter.dashboard import markup

_UPDATE_SECONDS = 0.25
_OUTPUT_SECONDS = 1.0
_USAGE_SECONDS = 1.5
# A notebook that was saved during a run and reloaded still points at its widget.
_finished: deque["Dashboard"] = deque()
_FINISHED_KEPT = 4


class Dashboard(anywidget.AnyWidget):
    """The live widget under a cell."""

    _esm = Path(__file__).with_suffix(".js").read_text("utf-8")
    _css = Path(__file__).with_suffix(".css").read_text("utf-8")

    headline = traitlets.Unicode().tag(sync=True)
    body = traitlets.Unicode().tag(sync=True)
    can_stop = traitlets.Bool(True).tag(sync=True)
    blocks_kernel = traitlets.Bool().tag(sync=True)
    ranks = traitlets.List(traitlets.Int()).tag(sync=True)
    # Pairs of a text and the ranks that have printed it.
    outputs: Any = traitlets.List().tag(sync=True)

    def __init__(self, job: Job, is_background: bool) -> None:
        self._job: Job | None = job
        self._is_background = is_background
        self.usage: dict[int, Usage] = {}
        self._updated_at = self._outputs_at = time.monotonic()
        self._outputs_version = -1
        super().__init__(ranks=job.ranks, blocks_kernel=not is_background, **self._view(job))
        self.on_msg(lambda _, content, buffers: self._hear(content))
        threading.Thread(target=self._measure, args=[job], daemon=True).start()

    def __repr__(self) -> str:
        return "The progress of a cell that was running. It shows only while that kernel runs."

    def update(self) -> None:
        job, now = self._job, time.monotonic()
        if job is None or (now < self._updated_at + _UPDATE_SECONDS and not job.done.is_set()):
            return
        self._updated_at, state = now, self._view(job)
        is_due = now >= self._outputs_at + _OUTPUT_SECONDS or job.done.is_set()
        if is_due and job.transcripts_version != self._outputs_version:
            self._outputs_at, self._outputs_version = now, job.transcripts_version
            state["outputs"] = list(group_ranks(job.transcripts()).items())
        with self.hold_sync():
            for name, value in state.items():
                setattr(self, name, value)

    def retire(self) -> None:
        self.update()
        self._job = None
        _finished.append(self)
        while len(_finished) > _FINISHED_KEPT:
            old = _finished.popleft()
            old.layout.close()
            old.close()

    def _view(self, job: Job) -> dict[str, Any]:
        headline = markup.headline(job)
        if self._is_background and not job.done.is_set():
            headline += ", in the background"
        return {
            "headline": headline,
            "body": markup.body(job, self.usage, is_live=True),
            "can_stop": not (job.done.is_set() or job.interrupts),
        }

    def _hear(self, content: Any) -> None:
        # A second interrupt would not wait for the end of the step.
        if content == {"type": "stop"} and (job := self._job) and not job.interrupts:
            job.interrupt()

    def _measure(self, job: Job) -> None:
        pause = _USAGE_SECONDS / 2
        job.read_usage()  # The first CPU figure would cover the idle time before the cell.
        while not job.done.wait(pause):
            usage, pause = job.read_usage(), _USAGE_SECONDS
            if not job.done.is_set():
                self.usage = usage
