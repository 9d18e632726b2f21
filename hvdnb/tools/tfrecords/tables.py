"""Text files as editors and spreadsheets save them, cut into lines and cells."""

import codecs
import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from bs4 import UnicodeDammit

from hvdnb.errors import UsageError
from hvdnb.tools.tfrecords.folders import IMAGE_SUFFIX, composed

_EMPTY = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
DELIMITERS = ",;\t|"
_NAME_FIRST = re.compile(rf'"?(.*?{IMAGE_SUFFIX})"?[\s:]+"?(.*?)"?')
_NAME_LAST = re.compile(rf'"?(.*?)"?\s+"?(\S+{IMAGE_SUFFIX})"?')


class TextFile(NamedTuple):
    """A file of labels or classes, with the value of --encoding."""

    path: Path
    encoding: str | None = None


class Line(NamedTuple):
    """A line of a file, numbered from 1."""

    number: int
    text: str


class Row(NamedTuple):
    """A line cut into cells."""

    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_lines(file: TextFile, note: Callable[[str], None]) -> list[Line]:
    """The lines that hold something."""
    path = file.path
    try:
        text = _decode(file, note)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not {file.encoding} text: {error}. Check --encoding."
        ) from None
    if "\0" in text:
        raise UsageError(
            f"{path} is not a text file. Save it as CSV or plain text, or give its --encoding."
        )
    # DOS tools end a file with Ctrl-Z, and joined files have byte-order marks inside.
    text = re.sub("[\x1a\ufeff\u200b]", "", composed(text)).replace("\xa0", " ")
    lines = [Line(*pair) for pair in enumerate(re.split(r"\r\n|\r|\n", text), start=1)]
    if not (lines := [line for line in lines if line.text.strip(f'{DELIMITERS}" ')]):
        raise UsageError(f"{path} is empty. Check the path, and that the file was saved.")
    return lines


def _decode(file: TextFile, note: Callable[[str], None]) -> str:
    data = file.path.read_bytes()
    if file.encoding:
        return data.decode(file.encoding)
    if data in _EMPTY:
        return ""
    found = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    if not (found.original_encoding or "").startswith("utf"):
        note(
            f"{file.path} is not UTF-8, and was read as {found.original_encoding}. If names come "
            "out wrong, give its encoding, such as --encoding shift_jis."
        )
    return found.unicode_markup or ""


def single_value(line: Line) -> str:
    """A line of a one-column list, without the quotes and empty cells that spreadsheets add."""
    return _unquoted(line.text.strip(f"{DELIMITERS} "))


def _unquoted(cell: str) -> str:
    quoted = re.fullmatch(r"""(["'])(.*)\1""", cell.strip())
    return (quoted[2] if quoted else cell).strip()


def readings(lines: list[Line]) -> Iterator[list[Row]]:
    """The table under each delimiter in turn, and last as columns between spaces."""
    for delimiter in DELIMITERS:
        if any(delimiter in line.text for line in lines):
            yield [Row(number, _cut_at(delimiter, text)) for number, text in lines]
    yield [Row(number, _cut_at_spaces(text.strip())) for number, text in lines]


def _cut_at(delimiter: str, text: str) -> list[str]:
    try:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        cells = [text]
    return [_unquoted(cell) for cell in cells]


def _cut_at_spaces(text: str) -> list[str]:
    # Names and labels may hold spaces themselves, so the suffix shows where a name ends.
    match = _NAME_FIRST.fullmatch(text) or _NAME_LAST.fullmatch(text)
    return list(match.groups()) if match else text.split(maxsplit=1)
