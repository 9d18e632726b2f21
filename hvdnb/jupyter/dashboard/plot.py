"""A small line chart as SVG."""

import math
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from hvdnb.client.tasks import Point

_WIDTH, _HEIGHT = 340, 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 322, 26, 134
_LEGEND_STEP = 62
# These can be told apart on white and on black, also with colour blindness.
BLUE, ORANGE, GREY = "#2196f3", "#ef7c00", "#858585"


@dataclass(frozen=True)
class Series:
    """One line of a chart."""

    name: str
    points: Sequence[Point]
    colour: str
    marks_points: bool = False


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
    as_image: bool,
    from_zero: bool = False,
) -> str:
    """Inline SVG follows the theme. An image survives the sanitiser of an untrusted notebook."""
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
    parts = [_text(_LEFT, 14, label, "start", 'font-weight="bold" font-size="12"')]
    for tick in y_ticks:
        y = place(0, tick)[1]
        parts.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="{GREY}" opacity=".3"/>')
        is_count = 1e4 <= tick < 1e9 and y_ticks[1] - y_ticks[0] >= 100
        parts.append(_text(_LEFT - 6, y + 4, _count(tick) if is_count else f"{tick:.4g}", "end"))
    parts += [_text(place(t, 0)[0], _BOTTOM + 15, _count(t), "middle") for t in x_ticks]
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 5, x_title, "middle"))
    for number, each in enumerate(series, start=1):
        parts += _line(each, [place(*point) for point in each.points])
        if series[-1].points:
            x = _RIGHT - _LEGEND_STEP * (len(series) - number)
            parts.append(_text(x, 14, each.name, "end", f'fill="{each.colour}"'))
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'width="{_WIDTH}" height="{_HEIGHT}" role="img" aria-label="{escape(label)} curve" '
        f'font-family="system-ui,sans-serif" font-size="11" '
        f'fill="{GREY if as_image else "currentColor"}">{"".join(parts)}</svg>'
    )
    if not as_image:
        return svg
    source = f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
    return f'<img alt="{escape(title)} curve" src="{source}" style="max-width:100%">'


def _line(series: Series, places: list[Point]) -> list[str]:
    line = " ".join(f"{x},{y}" for x, y in places)
    pen = f'fill="none" stroke="{series.colour}" stroke-width="1.6"'
    dots = places if series.marks_points and len(places) <= 40 else places[-1:]
    radius = 2.5 if series.marks_points else 2
    return [
        f'<polyline class="{series.name}" points="{line}" {pen}/>',
        *(f'<circle cx="{x}" cy="{y}" r="{radius}" fill="{series.colour}"/>' for x, y in dots),
    ]


def _text(x: float, y: float, words: str, anchor: str, more: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" {more}>{escape(words)}</text>'


def _count(value: float) -> str:
    size, suffix = next(
        (s, x) for s, x in ((1e6, "M"), (1e3, "k"), (1, "")) if value >= s or s == 1
    )
    return f"{value / size:g}{suffix}"
