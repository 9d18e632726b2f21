"""The curves of several cells or trials, together in one chart for each metric."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

from hvdnb.client.tasks import Point, thinned
from hvdnb.journal.wording import telling_first
from hvdnb.jupyter.dashboard.plot import Chart, Series, plot

# Each can be seen on white and on black.
_COLOURS = "#2196f3 #ef7c00 #2e9e5b #d6455d #9068d0 #a0785a #d860b8 #858585 #a0a020 #17a8b8".split()  # noqa: SIM905
_MOST_CHARTS = 6
_MOST_POINTS_IN_A_CHART = 2000
_CELL = "padding:1px 14px 1px 0;text-align:left"


class Curves(NamedTuple):
    """Of one cell or trial."""

    label: str
    colour: str
    axis: str
    by_metric: Mapping[str, Sequence[Point]]


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def overlaid(runs: Sequence[Curves], most_charts: int = _MOST_CHARTS) -> list[Chart]:
    charts = []
    for name in telling_first(name for run in runs for name in run.by_metric):
        for axis in dict.fromkeys(run.axis for run in runs if name in run.by_metric):
            having = [run for run in runs if name in run.by_metric and run.axis == axis]
            most = max(4, _MOST_POINTS_IN_A_CHART // len(having))
            series = [Series(r.label, thinned(r.by_metric[name], most), r.colour) for r in having]
            end = max(x for each in series for x, _ in each.points) or 1
            charts.append(plot(name, series, axis, end, labels_lines=True))
            if len(charts) == most_charts:
                return charts
    return charts


def legend_table(rows: Sequence[Sequence[str]], colours: Sequence[str]) -> str:
    """The first row is the header, and each other begins in the colour of its curves."""
    header = "".join(f'<td style="{_CELL}"><b>{escape(name)}</b></td>' for name in rows[0])
    body = "".join(
        f'<tr><td style="{_CELL};color:{own}">● {escape(first)}</td>'
        + "".join(f'<td style="{_CELL}">{escape(cell)}</td>' for cell in rest)
        + "</tr>"
        for (first, *rest), own in zip(rows[1:], colours, strict=True)
    )
    return (
        # Without these classes MathJax would typeset a name that has dollar signs.
        '<div class="tex2jax_ignore mathjax_ignore"><table style="margin:0;table-layout:auto;'
        f'border-collapse:collapse;font-size:12px"><tr>{header}</tr>{body}</table></div>'
    )
