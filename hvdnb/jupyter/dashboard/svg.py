"""A chart as inline SVG, which follows the page's theme."""

from html import escape

from hvdnb.jupyter.dashboard.plot import GREY, HEIGHT, WIDTH, Chart, Line, Text


def as_svg(chart: Chart) -> str:
    parts = [
        f'<path d="M{left} {y}H{right}" stroke="{GREY}" opacity=".3"/>'
        for (left, y), (right, _) in chart.grid
    ]
    parts += [*map(_text, chart.texts), *map(_line, chart.lines)]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        f'width="{WIDTH}" height="{HEIGHT}" role="img" aria-label="{escape(chart.title)} curve" '
        f'font-family="system-ui,sans-serif" fill="currentColor">{"".join(parts)}</svg>'
    )


def _text(text: Text) -> str:
    look = f'text-anchor="{text.anchor}" font-size="{text.size}"'
    if text.colour:
        look += f' fill="{text.colour}"'
    if text.is_bold:
        look += ' font-weight="bold"'
    return f'<text x="{text.x}" y="{text.y}" {look}>{escape(text.words)}</text>'


def _line(line: Line) -> str:
    points = " ".join(f"{x},{y}" for x, y in line.places)
    pen = f'fill="none" stroke="{line.colour}" stroke-width="1.6"'
    dots = "".join(
        f'<circle cx="{x}" cy="{y}" r="{line.radius}" fill="{line.colour}"/>' for x, y in line.dots
    )
    return f'<polyline class="{line.name}" points="{points}" {pen}/>{dots}'
