"""Reports a fit, evaluate, predict or loop to the notebook, a few times a second."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from hvdnb.config.values import count_of
from hvdnb.protocol.events import MOST_METRICS, Progress
from hvdnb.worker.context import worker
from hvdnb.worker.loss_watch import LossWatch
from hvdnb.worker.scalars import as_float

_REPORT_SECONDS = 0.25
# From all ranks together, whatever their number.
_REPORTS_A_SECOND = 200
# Speeds are those of the last few seconds.
_WINDOW_SECONDS = 4.0


class _Mark(NamedTuple):
    clock: float
    waited: float
    input: float
    steps: int
    samples: int


class Reporter:
    """Sends one task's progress to the notebook, a few times a second."""

    def __init__(self, title: str, verbose: Any, steps: int | None, epochs: int = 0) -> None:
        self._worker = worker()
        self._worker.tasks += 1  # Also when silent, so that the ranks number their tasks alike.
        self._task = self._worker.tasks
        self._shown = verbose != 0 or bool(self._worker.trial)
        self.loss_watch = LossWatch(self._task)
        self._by_epoch: dict[int, dict[str, float]] = {}
        self._title = title
        self._data = ""
        self.steps, self.epochs = steps, epochs
        self.epoch = self.step = self.samples = 0
        # Of a user's loop: whether its latest values were logged for one batch of many.
        self.ends_on_a_batch = False
        self._earlier_steps = 0
        self._metrics: dict[str, str] = {}
        # The first rank draws the bars and curves; the others only fill their rows.
        size = self._worker.size
        pause = max(2 * _REPORT_SECONDS, size / _REPORTS_A_SECOND)
        self._pause = pause if self._worker.rank else _REPORT_SECONDS
        self._report_at = 0.0
        self._began = self._epoch_began = time.monotonic_ns()
        self._first: _Mark | None = None
        self._marks: deque[_Mark] = deque()

    @property
    def due(self) -> bool:
        return self._shown and time.monotonic() >= self._report_at

    def describe_data(self, rows: int | None, origin: str) -> None:
        """The rows of all ranks in an epoch, if they are known yet, and where they come from."""
        count = "rows" if rows is None else count_of(rows, "row")
        if self._worker.size > 1:
            self._data = f"{count}, {origin}"
        elif rows is not None:
            self._data = count

    def begin_epoch(self, epoch: int) -> None:
        self.steps = self.steps or self.step or None
        self._epoch_began = time.monotonic_ns()
        self.epoch, self.step, self._earlier_steps = epoch, 0, self._earlier_steps + self.step

    def end_epoch(self, logs: Mapping[str, Any] | None) -> None:
        self.loss_watch.check_validation(logs or {}, self.epoch)
        if recording := self._worker.recording:
            recording.add_phase(f"epoch {self.epoch}", self._epoch_began)
        if self.due or self._worker.rank == 0:
            self.report(logs, ends_epoch=True)

    def report(
        self, logs: Mapping[str, Any] | None = None, done: bool = False, ends_epoch: bool = False
    ) -> None:
        if done and (recording := self._worker.recording):
            recording.add_phase(self._title, self._began)
            self._began = time.monotonic_ns()  # A loop is done again after each epoch.
        if not self._shown:
            return
        numbers = _numbers_in(logs or {})
        for name, number in numbers.items():
            if len(self._metrics) < MOST_METRICS or name in self._metrics:
                self._metrics[name] = f"{number:.4g}"
        if ends_epoch and numbers and (trial := self._worker.trial):
            self._by_epoch[self.epoch], trial.epochs = numbers, self._by_epoch
        waited = self._worker.supervisor.waited_seconds()
        total_steps, for_input = self._earlier_steps + self.step, self._worker.input_seconds
        now = _Mark(time.monotonic(), waited, for_input, total_steps, self.samples)
        self._report_at = now.clock + self._pause
        # Timing starts after the first step, which includes tracing.
        first = self._first = self._first or now
        self._marks.append(now)
        while len(self._marks) > 2 and self._marks[1].clock < now.clock - _WINDOW_SECONDS:
            self._marks.popleft()
        since = first if done else self._marks[0]
        seconds, steps = now.clock - since.clock, now.steps - since.steps
        self._worker.publish(
            Progress(
                task=self._task,
                title=self._title,
                epoch=self.epoch,
                epochs=self.epochs,
                step=self.step,
                steps=self.step if done else self.steps,
                total_steps=now.steps,
                seconds=now.clock - first.clock,
                samples_per_second=(now.samples - since.samples) / seconds if steps else None,
                step_seconds=seconds / steps if steps else None,
                waiting=(now.waited - since.waited) / seconds if steps else 0.0,
                metrics=dict(self._metrics),
                ends_epoch=ends_epoch,
                done=done,
                data=self._data,
                input=(now.input - since.input) / seconds if now.input > since.input else None,
            )
        )


def _numbers_in(logs: Mapping[str, Any]) -> dict[str, float]:
    return {str(name): n for name, value in logs.items() if (n := as_float(value)) is not None}
