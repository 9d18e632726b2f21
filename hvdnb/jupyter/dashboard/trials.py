"""A sweep in the widget: a row for each trial, and their curves together."""

from collections.abc import Sequence

from hvdnb.client.sweep.table import trial_table
from hvdnb.client.sweep.trial import Trial
from hvdnb.config.values import count_of
from hvdnb.jupyter.dashboard.overlay import Curves, colour, legend_table, overlaid
from hvdnb.jupyter.dashboard.picture import Picture, Section
from hvdnb.jupyter.dashboard.svg import as_svg

_MOST_ROWS = 200
_MOST_LIVE_CHARTS = 3


def as_html(trials: Sequence[Trial], is_live: bool) -> str:
    shown = _shown(trials)
    html = legend_table(trial_table(shown), [colour(trial.number) for trial in shown])
    if left_out := len(trials) - len(shown):
        html = f"<div>Not shown: {count_of(left_out, 'trial')}.</div>{html}"
    if is_live:  # Afterwards they are an output of their own.
        charts = overlaid(_curves(shown), _MOST_LIVE_CHARTS)
        html = f"<div>{' '.join(map(as_svg, charts))}</div>{html}"
    return html


def as_picture(trials: Sequence[Trial]) -> Picture | None:
    charts = overlaid(_curves(_shown(trials)))
    return Picture([Section("", charts)]) if charts else None


def _shown(trials: Sequence[Trial]) -> Sequence[Trial]:
    """The latest that have begun, and then the next ones."""
    begun = sum(bool(trial.report.ranks) for trial in trials)
    return trials[max(0, begun - _MOST_ROWS) :][:_MOST_ROWS]


def _curves(trials: Sequence[Trial]) -> list[Curves]:
    return [
        Curves(
            str(trial.number),
            colour(trial.number),
            "epoch" if task.counts_epochs else "step",
            {name: points for name, curve in task.curves.items() if (points := curve.points)},
        )
        for trial in trials
        if (task := trial.task)
    ]
