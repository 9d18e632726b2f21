"""Numbering the classes, so that all splits of a data set agree, also over separate runs."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from hvdnb.errors import UsageError
from hvdnb.tools.tfrecords import folders, manifest, tables
from hvdnb.tools.tfrecords.splits import DataSplit, class_folder_names

_WHOLE_NUMBER = re.compile("-?[0-9]+")


def number_classes(
    splits: Sequence[DataSplit],
    destination: Path,
    class_file: tables.TextFile | None,
    note: Callable[[str], None],
) -> list[str]:
    """The classes in label order."""
    names = set().union(*(split.classes for split in splits))
    _note_likely_typos(names, note)
    if class_file:
        return _from_file(class_file, splits, note)
    _check_related([(split.folder, split.classes) for split in splits])
    if not splits[0].name:
        names |= _in_other_splits(splits[0])
    earlier = _converted_beside(destination)
    classes = _inherited(earlier, destination, names, note)
    classes += _in_order(names - set(classes))
    for folder, theirs in earlier.items():
        if not _agree(classes, theirs):
            note(
                f"{folder} numbers some of these classes differently. If it is the same data set, "
                f"convert again with --classes {folder / manifest.CLASSES}."
            )
    return classes


def _in_order(names: set[str]) -> list[str]:
    if all(_WHOLE_NUMBER.fullmatch(name) for name in names):
        return sorted(sorted(names), key=int)
    return sorted(names)


def _agree(first: list[str], second: list[str]) -> bool:
    labels = {name: label for label, name in enumerate(first)}
    return all(labels.get(name, label) == label for label, name in enumerate(second))


def _note_likely_typos(names: set[str], note: Callable[[str], None]) -> None:
    plain = {name: unicodedata.normalize("NFKC", name).casefold().strip(". ") for name in names}
    spellings = Counter(plain.values())
    if alike := sorted(name for name in names if spellings[plain[name]] > 1):
        note(f"These classes are spelt almost alike, and stay apart: {', '.join(alike[:6])}.")
    words = sorted(name for name in names if not _WHOLE_NUMBER.fullmatch(name))
    if 0 < 2 * len(words) < len(names):
        note(f"Most classes are numbers but {words[0]!r} is not, so all are ordered as text.")


def _from_file(
    file: tables.TextFile, splits: Sequence[DataSplit], note: Callable[[str], None]
) -> list[str]:
    path = file.path
    classes = [tables.single_value(line) for line in tables.read_lines(file, note)]
    for name, count in Counter(classes).items():
        if count > 1:
            raise UsageError(f"{path} lists {name!r} {count} times. List each class once.")
    used = {name for split in splits for name in split.images.values()}
    if missing := sorted(used - set(classes)):
        raise UsageError(
            f"{path} lacks {len(missing)} of the classes, such as {missing[0]!r}. "
            "List every class name, one per line."
        )
    return classes


def _check_related(splits: list[tuple[Path, set[str]]]) -> None:
    """Class names in one split and numbers in another would give labels that never match."""
    first, known = max(splits, key=lambda split: len(split[1]))
    for folder, names in splits:
        if not names & known:
            raise UsageError(
                f"{first} and {folder} have no class in common: one has {min(known)!r}, the other "
                f"{min(names)!r}. Name the classes alike, or list them all in --classes FILE."
            )


def _in_other_splits(split: DataSplit) -> set[str]:
    """A validation folder may lack a class that the training folder beside it has."""
    names: set[str] = set()
    for folder in folders.neighbours(split.folder):
        with suppress(OSError):
            if folders.are_splits_of_one_set(split.folder, folder):
                theirs = class_folder_names(folder)
                names |= theirs if theirs & split.classes else set()
    return names


def _converted_beside(destination: Path) -> dict[Path, list[str]]:
    found = {}
    for folder in filter(manifest.is_converted, folders.neighbours(destination)):
        with suppress(UsageError):
            found[folder] = manifest.Manifest.read(folder).classes
    return found


def _inherited(
    earlier: dict[Path, list[str]], destination: Path, names: set[str], note: Callable[[str], None]
) -> list[str]:
    related = [folder for folder in earlier if folders.are_splits_of_one_set(destination, folder)]
    if not related:
        return []
    # Each run only appends to the list that it inherits, so the longest holds the others.
    fullest = max(related, key=lambda folder: len(earlier[folder]))
    _check_related([(fullest, set(earlier[fullest])), (destination, names)])
    note(f"Class numbers follow {fullest / manifest.CLASSES}.")
    return list(earlier[fullest])
