"""A fit, evaluate, predict or loop as the notebook knows it, folded from the ranks' reports."""

import math
from collections.abc import Iterable, Sequence
from statistics import median

from hvdnb.protocol.events import Progress

MOST_POINTS = 240
# A rank is a straggler if its own part of a step takes this much longer than the others'.
_STRAGGLER_RATIO = 1.3
_STRAGGLER_SECONDS = 0.001
_SETTLED_SECONDS = 1.0

Point = tuple[float, float]


def thinned(points: Sequence[Point], most: int) -> list[Point]:
    """Evenly spaced ones, with the first and the last."""
    if len(points) <= most:
        return list(points)
    return [points[round(n * (len(points) - 1) / (most - 1))] for n in range(most)]


class Curve:
    """Keeps its size bounded by averaging ever longer runs of points."""

    def __init__(self, points: Iterable[Point] = ()) -> None:
        self._points = list(points)
        self._run_length = 1
        self._run = (0.0, 0.0, 0)

    @property
    def points(self) -> list[Point]:
        x, y, count = self._run
        return [*self._points, (x / count, y / count)] if count else self._points.copy()

    def add(self, x: float, y: float) -> None:
        self._run = self._run[0] + x, self._run[1] + y, self._run[2] + 1
        if self._run[2] == self._run_length:
            self._points, self._run = self.points, (0.0, 0.0, 0)
        if len(self._points) == MOST_POINTS:
            pairs = zip(self._points[::2], self._points[1::2], strict=True)
            self._points = [((a[0] + b[0]) / 2, (a[1] + b[1]) / 2) for a, b in pairs]
            self._run_length *= 2


class Task:
    """One fit, evaluation, prediction or loop, as all ranks report it."""

    def __init__(self, first_rank: int, report: Progress) -> None:
        self.reports: dict[int, Progress] = {}
        self.curves: dict[str, Curve] = {}
        self.counts_epochs = bool(report.epochs and report.steps)
        self._leader = first_rank
        self._last_drawn: dict[str, tuple[float, str]] = {}

    @property
    def lead(self) -> Progress:
        return self.reports[self._leader]

    def add(self, rank: int, report: Progress) -> None:
        self.reports = self.reports | {rank: report}  # Replaced, so views need no lock.
        if rank < self._leader:  # Its first report came late.
            self._leader, self.curves, self._last_drawn = rank, {}, {}
        if rank == self._leader and report.title not in ("evaluate", "predict"):
            self._draw(report)

    def _draw(self, report: Progress) -> None:
        x = float(report.total_steps)
        if self.counts_epochs:
            x = report.epoch - 1 + min(1.0, report.step / (report.steps or 1))
        for name, text in report.metrics.items():
            # Between validations a report repeats the last one's values.
            last_x, last_text = self._last_drawn.get(name, (None, None))
            is_stale = name.startswith("val_") and text == last_text and not report.ends_epoch
            if not is_stale and (x, text) != (last_x, last_text) and math.isfinite(float(text)):
                self._last_drawn[name] = x, text
                if name not in self.curves:
                    self.curves = self.curves | {name: Curve()}
                self.curves[name].add(x, float(text))

    @property
    def is_done(self) -> bool:
        return self.lead.done

    @property
    def samples_per_second(self) -> float | None:
        return sum(report.samples_per_second or 0 for report in self.reports.values()) or None

    @property
    def epoch_fraction(self) -> float | None:
        lead = self.lead
        return min(1.0, lead.step / lead.steps) if lead.steps else 1.0 if lead.done else None

    @property
    def fraction(self) -> float | None:
        lead, within = self.lead, self.epoch_fraction
        return min(1.0, (lead.epoch - 1 + (within or 0)) / lead.epochs) if lead.epochs else within

    @property
    def seconds_left(self) -> float | None:
        lead = self.lead
        if lead.done or not (lead.steps and lead.step_seconds):
            return None
        steps = lead.steps - lead.step + lead.steps * max(0, lead.epochs - lead.epoch)
        # The mean over all epochs includes the validations.
        mean = lead.seconds / max(1, lead.total_steps - 1)
        return max(0, steps) * (mean if lead.total_steps > lead.step else lead.step_seconds)

    def stragglers(self) -> list[int]:
        """In step with each other, all ranks' steps take as long. A straggler waits least."""
        own = {
            rank: report.step_seconds * (1 - report.waiting)
            for rank, report in self.reports.items()
            if report.step_seconds and report.seconds >= _SETTLED_SECONDS
        }
        if len(own) < 2:
            return []
        usual = median(sorted(own.values())[:-1])
        limit = max(_STRAGGLER_RATIO * usual, usual + _STRAGGLER_SECONDS)
        return sorted(rank for rank, seconds in own.items() if seconds > limit)
