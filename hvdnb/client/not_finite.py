"""Says once for each fit or loop where its loss first became NaN or infinite."""

import time

from hvdnb.config.values import name_ranks
from hvdnb.protocol.events import NotFinite

# For the other ranks' reports, of which one may be earlier.
_HOLD_SECONDS = 0.5


class NotFiniteLosses:
    """Collects the ranks' reports."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._reports: dict[int, dict[int, NotFinite]] = {}
        self._due_at: dict[int, float] = {}

    def add(self, rank: int, report: NotFinite) -> None:
        is_first = report.task not in self._reports
        self._reports[report.task] = self._reports.get(report.task, {}) | {rank: report}
        if is_first:
            self._due_at[report.task] = time.monotonic() + _HOLD_SECONDS

    def take_notices(self, is_over: bool) -> list[str]:
        now = time.monotonic()
        due = [task for task, at in list(self._due_at.items()) if is_over or now > at]
        for task in due:
            del self._due_at[task]
        return [self._describe(self._reports[task]) for task in due]

    def _describe(self, reports: dict[int, NotFinite]) -> str:
        epoch, step = min((report.epoch, report.step) for report in reports.values())
        first = {r: each for r, each in reports.items() if (each.epoch, each.step) == (epoch, step)}
        value = "NaN" if any(each.value == "nan" for each in first.values()) else "infinite"
        where = f", first on {name_ranks(first)}" if self._ranks > 1 else ""
        lines = [f"hvdnb: the loss became {value} in step {step} of epoch {epoch}{where}."]
        lines += [f"  rank {r}: {first[r].detail}" for r in sorted(first)[:8] if first[r].detail]
        return "\n".join(lines)
