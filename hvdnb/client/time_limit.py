"""Warns while there is still time to save, before a scheduler ends the job."""

import sys
import time

from hvdnb.client.registry import Record
from hvdnb.config.values import format_duration

_WARN_AT_SECONDS = (600, 120)
_READ_SECONDS = 2.0


class TimeLimit:
    """Follows the time that a cluster's job has left."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._read_at = 0.0 if record.state().job else float("inf")
        self._marks_passed = 0

    def warn(self) -> None:
        if time.monotonic() < self._read_at:
            return
        self._read_at = time.monotonic() + _READ_SECONDS
        state = self._record.state()
        left = (state.ends_at or float("inf")) - time.time()
        passed = sum(left <= mark for mark in _WARN_AT_SECONDS)
        if passed > self._marks_passed:
            print(
                f"hvdnb: {state.job} reaches its time limit in {format_duration(left)}, and the "
                "workers' variables are then lost. Pull what you need, or train with checkpoint=.",
                file=sys.stderr,
                flush=True,
            )
        self._marks_passed = passed
