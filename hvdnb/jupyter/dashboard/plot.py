"""A small line chart as texts and lines, which svg.py and picture.py draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hvdnb.client.tasks import Point

WIDTH, HEIGHT = 340, 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 322, 26, 134
_LEGEND_STEP = 62
_MOST_LABELS = 12
# These can be told apart on white and on black, also with colour blindness.
BLUE, ORANGE, GREY = "#2196f3", "#ef7c00", "#858585"


@dataclass(frozen=True)
class Series:
    """One line of a chart."""

    name: str
    points: Sequence[Point]
    colour: str
    marks_points: bool = False


@dataclass(frozen=True)
class Text:
    """`y` is its baseline. Without a colour it has that of the text around the chart."""

    x: float
    y: float
    words: str
    anchor: Literal["start", "middle", "end"]
    colour: str | None = None
    size: int = 11
    is_bold: bool = False


@dataclass(frozen=True)
class Line:
    """A series in its place."""

    name: str
    colour: str
    places: list[Point]
    dots: list[Point]
    radius: float


@dataclass(frozen=True)
class Chart:
    """All places are in pixels from the top left corner."""

    title: str
    grid: list[tuple[Point, Point]]
    texts: list[Text]
    lines: list[Line]


def ticks(low: float, high: float, smallest: float = 0.0) -> list[float]:
    """Three to six round values that span the range."""
    span = high - low if high - low > 1e-6 * abs(high) else abs(high) / 10 or 1.0
    power = 10 ** math.floor(math.log10(span / 4))
    step = max(smallest, next(power * n for n in (1, 2, 5, 10) if power * n * 4 >= span * 0.999))
    first = math.floor(low / step + 1e-9)
    return [n * step for n in range(first, max(first + 1, math.ceil(high / step - 1e-9)) + 1)]


def plot(
    title: str,
    series: Sequence[Series],
    x_title: str,
    x_end: float,
    from_zero: bool = False,
    labels_lines: bool = False,
) -> Chart:
    """With `labels_lines`, a few series are named at their ends, and many not at all."""
    ys = [y for each in series for _, y in each.points]
    if from_zero:
        ys.append(0.0)
    x_ticks = [tick for tick in ticks(0, x_end, smallest=1) if tick <= x_end]
    y_ticks = ticks(min(ys), max(ys))

    def place(x: float, y: float) -> tuple[float, float]:
        height = (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        across = _LEFT + (_RIGHT - _LEFT) * x / x_end
        return round(across, 1), round(_BOTTOM - (_BOTTOM - _TOP) * height, 1)

    label = "".join(filter(str.isprintable, title))
    label = label if len(label) <= 24 else f"{label[:23]}…"
    texts = [Text(_LEFT, 14, label, "start", size=12, is_bold=True)]
    grid: list[tuple[Point, Point]] = []
    for tick in y_ticks:
        y = place(0, tick)[1]
        grid.append(((_LEFT, y), (_RIGHT, y)))
        is_count = 1e4 <= tick < 1e9 and y_ticks[1] - y_ticks[0] >= 100
        texts.append(Text(_LEFT - 6, y + 4, _count(tick) if is_count else f"{tick:.4g}", "end"))
    texts += [Text(place(t, 0)[0], _BOTTOM + 15, _count(t), "middle") for t in x_ticks]
    texts.append(Text((_LEFT + _RIGHT) / 2, HEIGHT - 5, x_title, "middle"))
    if labels_lines:
        texts += _end_labels([(each, place(*each.points[-1])) for each in series])
    elif series[-1].points:
        for from_right, each in enumerate(reversed(series)):
            texts.append(
                Text(_RIGHT - _LEGEND_STEP * from_right, 14, each.name, "end", each.colour)
            )
    lines = [_line(each, [place(*point) for point in each.points]) for each in series]
    return Chart(label, grid, texts, lines)


def _end_labels(ends: list[tuple[Series, Point]]) -> list[Text]:
    """Those that would cover another are left out."""
    labels: list[Text] = []
    for series, (x, y) in ends if len(ends) <= _MOST_LABELS else ():
        if all(abs(x - other.x) > 24 or abs(y - 4 - other.y) > 9 for other in labels):
            labels.append(Text(x, y - 4, series.name, "end", series.colour, size=10))
    return labels


def _line(series: Series, places: list[Point]) -> Line:
    dots = places if series.marks_points and len(places) <= 40 else places[-1:]
    return Line(series.name, series.colour, places, dots, 2.5 if series.marks_points else 2)


def _count(value: float) -> str:
    size, suffix = next(
        (s, x) for s, x in ((1e6, "M"), (1e3, "k"), (1, "")) if value >= s or s == 1
    )
    return f"{value / size:g}{suffix}"
