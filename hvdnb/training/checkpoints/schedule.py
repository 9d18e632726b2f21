"""When the next checkpoint is due."""

import re
import time
from contextlib import suppress
from typing import Any

from hvdnb.config.values import parse_duration
from hvdnb.errors import UsageError
from hvdnb.training.checkpoints.state import FitState


def _parse_interval(every: Any) -> tuple[str, float]:
    match = re.fullmatch(r"([1-9][0-9]*) ?(?:(epoch|step)s?)?", str(every).strip().lower())
    if match:
        return match[2] or "epoch", int(match[1])
    with suppress(UsageError):
        if isinstance(every, str) and every[-1:].isalpha():
            return "time", parse_duration(every)
    raise UsageError(
        f'checkpoint_every={every!r} is not known. Write 2 (epochs), "500 steps" or "10m".'
    )


class Schedule:
    """Counts the epochs, steps or seconds of `checkpoint_every`."""

    def __init__(self, every: Any) -> None:
        self._unit, self._interval = _parse_interval(1 if every is None else every)
        self._saved_at = time.monotonic()
        self._saved_step: int | None = None

    def is_due(self, state: FitState, epoch_ended: bool) -> bool:
        if self._saved_step is None:
            self._saved_step = state.total_steps - (1 if epoch_ended else 0)
        if self._unit == "epoch":
            return epoch_ended and state.epoch % self._interval == 0
        if self._unit == "step":
            return state.total_steps >= self._saved_step + self._interval
        return time.monotonic() >= self._saved_at + self._interval

    def count_from(self, state: FitState) -> None:
        self._saved_at, self._saved_step = time.monotonic(), state.total_steps
