"""Matching a label file to the images that it describes."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from hvdnb.errors import UsageError
from hvdnb.tools.tfrecords import tables
from hvdnb.tools.tfrecords.folders import IMAGE_SUFFIX, Listing, composed, is_image_name
from hvdnb.tools.tfrecords.tables import Line, Row

# The best header for the label column comes first.
_LABEL_HEADERS = (
    *("label", "labels", "class", "classname", "classlabel", "labelname", "synset", "wnid"),
    *("category", "target", "classid", "labelid", "categoryid", "breed", "species"),
)
_NO_LABEL = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "\\N", "-"}
_FORMS = "Write one `file,label` per line, or one label per line in sorted file order."


@dataclass(frozen=True)
class Labels:
    """What a label file says of the images."""

    by_path: dict[str, str]
    # With those of absent images, so that each part of a data set gets the same classes.
    classes: set[str]


class _ImageIndex:
    """Finds an image by any end of its path, in any case, with or without its suffix."""

    def __init__(self, listings: Sequence[Listing]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for listing in listings:
            for image in listing.images:
                self._by_stem[_stem(image)].append(os.path.join(listing.folder, image))

    def find_all(self, names: list[str]) -> list[list[str]]:
        names = [name.replace("\\", "/").removeprefix("./") for name in names]
        found = [self._find(name) for name in names]
        fits = [
            bool(paths) and _likeness(name, composed(paths[0]))[0] > 0
            for name, paths in zip(names, found, strict=True)
        ]
        # Where the folders are today's, train/1.jpg says nothing about test/1.jpg.
        if any(fits):
            for place, name in enumerate(names):
                if "/" in name and not fits[place]:
                    found[place] = []
        return found

    def _find(self, name: str) -> list[str]:
        paths = self._by_stem.get(_stem(name), [])
        if len(paths) < 2:
            return paths
        scores = [_likeness(name, composed(path)) for path in paths]
        best = max(scores)
        return [path for path, score in zip(paths, scores, strict=True) if score == best]

    def has_stem(self, name: str) -> bool:
        return _stem(name.replace("\\", "/")) in self._by_stem


def _stem(path: str) -> str:
    name = composed(path).rpartition("/")[2].casefold()
    stem = name.rpartition(".")[0] if is_image_name(name) else name
    # Spreadsheets drop the leading zeros of a number.
    return stem.lstrip("0") or "0" if stem.isdecimal() else stem


def _likeness(name: str, path: str) -> tuple[int, bool, bool]:
    *name_folders, base = name.split("/")
    *path_folders, file = path.split("/")
    pairs = zip(reversed(name_folders), reversed(path_folders), strict=False)
    common = list(takewhile(lambda pair: pair[0] == pair[1], pairs))
    return len(common), base == file, base == file.rpartition(".")[0]


def read_labels(
    file: tables.TextFile, listings: Sequence[Listing], note: Callable[[str], None]
) -> Labels:
    path, lines = file.path, tables.read_lines(file, note)
    index = _ImageIndex(listings)
    rows, name_column, most = [], 0, 0
    for reading in tables.readings(lines):
        for column, count in _count_names(reading, index).items():
            # pandas's row numbers, under an empty header, can pass for names like 0.jpg too.
            is_row_number = column == 0 and not reading[0].cell(0)
            if count > most and not (is_row_number and _counts_up(reading[1:])):
                rows, name_column, most = reading, column, count
    if most:
        return _by_name(path, rows, name_column, index, note)
    return _by_position(path, lines, listings, note)


def _count_names(rows: list[Row], index: _ImageIndex) -> dict[int, int]:
    """Different images per column: labels 0 to 9 also look like the names of 0.jpg to 9.jpg."""
    names = defaultdict(set)
    wide = [row for row in rows if sum(map(bool, row.cells)) > 1]
    for row in wide:
        for column, cell in enumerate(row.cells):
            # Cut at the wrong delimiter, `a.jpg;cat/dog` must not pass for dog.jpg.
            if index.has_stem(cell) and not re.search(rf"{IMAGE_SUFFIX}\W.*/", cell):
                names[column].add(cell)
    return {
        column: len(found)
        for column, found in names.items()
        if any(map(is_image_name, found)) or _is_mostly_unique(wide, column)
    }


def _counts_up(rows: list[Row]) -> bool:
    return all(row.cell(0) == str(place) and len(row.cells) > 2 for place, row in enumerate(rows))


def _is_mostly_unique(rows: list[Row], column: int) -> bool:
    return 2 * len({row.cell(column) for row in rows}) > len(rows)


def _by_name(
    path: Path, rows: list[Row], name_column: int, index: _ImageIndex, note: Callable[[str], None]
) -> Labels:
    found = index.find_all([row.cell(name_column) for row in rows])
    start = next(place for place, images in enumerate(found) if images)
    matched = [row for row, images in zip(rows, found, strict=True) if images]
    column = _label_column(path, rows[:start], matched, name_column)
    by_path: dict[str, str] = {}
    absent, classes = [], set()
    for place, (row, images) in enumerate(zip(rows, found, strict=True)):
        name, label = row.cell(name_column), _label(row.cell(column))
        where = f"{path}, line {row.number}"
        if name.startswith("#") and not (images and "/" not in name):
            continue
        if len(images) > 1:
            raise UsageError(
                f"{where}: {name} could be {images[0]} or {images[1]}. "
                "Write the folder and suffix in the label file, or convert one folder at a time."
            )
        if images and re.search(r"(^|\s)[0-9.]+\s+[0-9.]+$", label):
            raise UsageError(
                f"{where}: {label!r} looks like several columns or labels. "
                "Keep only the file name and one label."
            )
        if images and label and by_path.setdefault(images[0], label) != label:
            raise UsageError(
                f"{where}: {name} is labelled {label!r} here and {by_path[images[0]]!r} above. "
                "Keep one label per image."
            )
        if label and (images or is_image_name(name)):
            classes.add(label)
        if not images and (place > start or is_image_name(name)):
            absent.append(row)
    if absent:
        note(
            f"Lines of {path} that name no image here: {len(absent)}, "
            f"first line {absent[0].number} ({absent[0].cell(name_column)})."
        )
    return Labels(by_path, classes)


def _header_word(cell: str) -> str:
    return re.sub("[^a-z]", "", cell.lower())


def _label_column(path: Path, above: list[Row], rows: list[Row], name_column: int) -> int:
    filled = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    filled.discard(name_column)
    if len(filled) == 1:
        return filled.pop()
    for header in reversed(above):
        columns = {_header_word(header.cell(column)): column for column in sorted(filled)}
        # A row wider than its header has an unquoted delimiter, which would cut its label short.
        fits = max(filled) < len(header.cells)
        for word in _LABEL_HEADERS:
            if fits and word in columns:
                return columns[word]
    widest = max(rows, key=lambda row: sum(map(bool, row.cells)))
    raise UsageError(
        f"{path}, line {widest.number}: it is unclear which of {widest.cells} is the label. "
        "Add a header that calls its column `label`, and quote labels that hold the delimiter."
    )


def _label(cell: str) -> str:
    if cell in _NO_LABEL or re.fullmatch("#[A-Z/0]+[!?]", cell):
        return ""
    # pandas writes whole numbers as 3.0 once a column has a gap, and NumPy as 3.000e+00.
    if re.fullmatch(r"-?[0-9]{1,9}([.,]0+|(\.[0-9]+)?[eE]\+0[0-9])", cell):
        number = float(cell.replace(",", "."))
        return str(int(number)) if number.is_integer() else cell
    return cell


def _by_position(
    path: Path, lines: list[Line], listings: Sequence[Listing], note: Callable[[str], None]
) -> Labels:
    values = [tables.single_value(line) for line in lines]
    if _names_files(values):
        first = os.path.join(listings[0].folder, listings[0].images[0])
        raise UsageError(
            f"No line of {path} gives a label to an image here, such as {first}. "
            f"Line {lines[-1].number} is {values[-1]!r}. {_FORMS}"
        )
    counts = [len(listing.images) for listing in listings]
    # A header is told by its word; told by the count, it would hide a lost line.
    if values and _header_word(values[0]) in _LABEL_HEADERS and values[0] not in values[1:]:
        values = values[1:]
    if counts.count(len(values)) != 1:
        held = " and ".join(f"{len(each.images)} in {each.folder}" for each in listings)
        raise UsageError(
            f"{path} has {len(values)} labels without file names, which must match the number of "
            f"images in exactly one folder; there are {held}. {_FORMS} "
            "A list of the classes goes with --classes."
        )
    listing = listings[counts.index(len(values))]
    if listing.images != sorted(listing.images, key=_number_aware):
        note(
            f"{path} is matched to the files in character order, where 10.jpg comes before 2.jpg. "
            "If it is in numeric order, write the file names into it and convert again."
        )
    pairs = zip(listing.images, map(_label, values), strict=True)
    by_path = {os.path.join(listing.folder, image): label for image, label in pairs if label}
    return Labels(by_path, set(by_path.values()))


def _names_files(values: list[str]) -> bool:
    """Whether the lines are about other images, where each would become a class of its own."""
    if any(re.search(rf"{IMAGE_SUFFIX}\b", value) for value in values):
        return True
    are_rows = all(re.search(rf"[{tables.DELIMITERS} ]", value) for value in values)
    return are_rows and len(set(values)) == len(values) > 2


def _number_aware(name: str) -> str:
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)
