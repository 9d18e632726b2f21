"""Notices the first step at which a rank's loss is NaN or infinite."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from hvdnb.protocol.events import NotFinite
from hvdnb.worker.context import note, worker
from hvdnb.worker.scalars import as_float


class LossWatch:
    """Of one fit or loop. The notebook hears from each rank, and names the earliest."""

    def __init__(self, task: int) -> None:
        self._task = task
        self._is_on = True
        self.has_fired = self._has_named_validation = False

    def check(
        self, logs: Mapping[str, Any], epoch: int, step: int, explain: Callable[[], str] = str
    ) -> None:
        if not self._is_on or (loss := logs.get("loss")) is None:
            return
        if (value := as_float(loss)) is None:
            self._is_on = False
        elif not math.isfinite(value):
            self._is_on, self.has_fired = False, True
            worker().publish(NotFinite(self._task, epoch, step, str(value), explain()))

    def check_validation(self, logs: Mapping[str, Any], epoch: int) -> None:
        """At an epoch's end. After a bad training loss, a bad validation loss is no news."""
        training, validation = (as_float(logs.get(name)) for name in ("loss", "val_loss"))
        if self._has_named_validation or training is None or validation is None:
            return
        if math.isfinite(training) and not math.isfinite(validation):
            self._has_named_validation = True
            value = "NaN" if math.isnan(validation) else "infinite"
            note(
                f"the validation loss became {value} in epoch {epoch}, although the training loss "
                "is finite. Look for NaN or infinite values in the validation data."
            )
