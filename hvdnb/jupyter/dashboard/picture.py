"""Charts as one PNG, for an output of its own.

A sanitised export prints an image inside HTML as text, and an untrusted notebook shows no SVG.
"""

import io
import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from hvdnb.client.tasks import Point
from hvdnb.jupyter.dashboard.plot import GREY, HEIGHT, WIDTH, Chart, Text

_MOST_COLUMNS = 3
_HEADING_HEIGHT = 22
# Pillow's lines have no smooth edges, so they are drawn large. Half of that suits a dense screen.
_SCALE = 4
_ANCHORS = {"start": "ls", "middle": "ms", "end": "rs"}
_CLEAR, _GRID = f"{GREY}00", f"{GREY}4d"


class Section(NamedTuple):
    """Charts that begin a new row. The heading may be empty."""

    heading: str
    charts: Sequence[Chart]


class Picture:
    """For IPython's `display`. Its background is clear, and its colours suit both themes."""

    def __init__(self, sections: Sequence[Section]) -> None:
        self._sections = sections
        self._columns = min(_MOST_COLUMNS, max(len(section.charts) for section in sections))

    def __repr__(self) -> str:
        titles = (chart.title for section in self._sections for chart in section.charts)
        return f"Curves of {', '.join(titles)}"

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        width, height = self._columns * WIDTH, sum(map(self._height, self._sections))
        image, top = Image.new("RGBA", (2 * width, 2 * height), _CLEAR), 0
        for section in self._sections:
            charts_top = top
            if section.heading:
                heading = Text(8, 16, section.heading, "start", size=13)
                image.paste(
                    _draw(Chart("", [], [heading], []), width, _HEADING_HEIGHT), (0, 2 * top)
                )
                charts_top += _HEADING_HEIGHT
            for number, chart in enumerate(section.charts):
                row, column = divmod(number, self._columns)
                corner = 2 * column * WIDTH, 2 * (charts_top + row * HEIGHT)
                image.paste(_draw(chart, WIDTH, HEIGHT), corner)
            top += self._height(section)
        file = io.BytesIO()
        # A palette makes the saved notebook several times smaller.
        image.quantize(method=Image.Quantize.FASTOCTREE).save(file, "PNG")
        return file.getvalue(), {"width": width}

    def _height(self, section: Section) -> int:
        rows = math.ceil(len(section.charts) / self._columns)
        return rows * HEIGHT + (_HEADING_HEIGHT if section.heading else 0)


def _draw(chart: Chart, width: int, height: int) -> Image.Image:
    """At twice the size."""
    image = Image.new("RGBA", (_SCALE * width, _SCALE * height), _CLEAR)
    pen = ImageDraw.Draw(image)
    for ends in chart.grid:
        pen.line(_scaled(ends), _GRID, _SCALE)
    for text in chart.texts:
        place, font = (_SCALE * text.x, _SCALE * text.y), _font(text.size)
        anchor, stroke = _ANCHORS[text.anchor], 1 if text.is_bold else 0
        pen.text(place, text.words, text.colour or GREY, font, anchor, stroke_width=stroke)
    for line in chart.lines:
        if len(line.places) > 1:
            pen.line(_scaled(line.places), line.colour, round(1.6 * _SCALE), joint="curve")
        for x, y in line.dots:
            box = [(x - line.radius, y - line.radius), (x + line.radius, y + line.radius)]
            pen.ellipse(_scaled(box), line.colour)
    return image.reduce(_SCALE // 2)


def _scaled(places: Sequence[Point]) -> list[Point]:
    return [(_SCALE * x, _SCALE * y) for x, y in places]


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", _SCALE * (size - 1))  # It runs wide.
    except OSError:
        return ImageFont.load_default(_SCALE * size)  # It has only Latin letters.
