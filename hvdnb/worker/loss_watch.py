"""Notices the first step at which a rank's loss is NaN or infinite."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from hvdnb.protocol.events import NotFinite
from hvdnb.worker.context import worker


class LossWatch:
    """Of one fit or loop. The notebook hears from each rank, and names the earliest."""

    def __init__(self, task: int) -> None:
        self._task = task
        self._is_on = True
        self.has_fired = False

    def check(
        self, logs: Mapping[str, Any], epoch: int, step: int, explain: Callable[[], str] = str
    ) -> None:
        if not self._is_on or (loss := logs.get("loss")) is None:
            return
        try:
            value = float(loss.detach() if hasattr(loss, "detach") else loss)
        except (TypeError, ValueError, RuntimeError):  # Not one number.
            self._is_on = False
            return
        if not math.isfinite(value):
            self._is_on, self.has_fired = False, True
            worker().publish(NotFinite(self._task, epoch, step, str(value), explain()))
