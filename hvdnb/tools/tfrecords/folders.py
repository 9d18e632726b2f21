"""Finding images, class folders and splits on disk."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hvdnb.tools.tfrecords import manifest

IMAGE_SUFFIX = r"\.(?i:jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|p[bgnp]m)"
_IMAGE_NAME = re.compile(f"{IMAGE_SUFFIX}$")
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval(uation)?)(?![a-z])"
)


@dataclass(frozen=True)
class Listing:
    """The files at any depth under `folder`, as sorted relative paths."""

    folder: Path
    images: list[str]
    others: list[str]

    def has_class_folders(self) -> bool:
        parents = [image.partition("/")[0] for image in self.images if "/" in image]
        return 2 * len(parents) > len(self.images) and set(parents) != {"images"}


def is_image_name(name: str) -> bool:
    return bool(_IMAGE_NAME.search(name))


def composed(text: str) -> str:
    """macOS stores an accented letter as two characters, and editors as one."""
    return unicodedata.normalize("NFC", text)


def list_files(folder: Path) -> Listing:
    names = sorted(_walk(folder, "", frozenset()))
    images = [name for name in names if is_image_name(name)]
    return Listing(folder, images, [name for name in names if not is_image_name(name)])


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    real = folder.resolve()
    # Links are followed, as data sets are often put together from them, but not in a circle.
    if real in above or manifest.is_converted(folder):
        return
    for entry in _visible_entries(folder):
        if entry.is_dir():
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name


def _visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return [entry for entry in entries if entry.name[0] != "." and entry.name != "__MACOSX"]


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in _visible_entries(folder) if entry.is_dir())


def _family(folder: Path) -> str | None:
    """What the splits of one data set have in common: `seg_*` for seg_train and seg_test."""
    family, count = _SPLIT_WORD.subn("*", folder.name.lower(), count=1)
    return family if count else None


def is_test_split(folder: Path) -> bool:
    word = _SPLIT_WORD.search(folder.name.lower())
    return word is not None and word[0].startswith("test")


def split_folders(source: Path) -> list[Path]:
    """Folders such as train/ and validation/; none if `source` holds classes or images."""
    folders = subfolders(source)
    families = defaultdict(list)
    for folder in folders:
        if _family(folder) and not manifest.is_converted(folder):
            families[_family(folder)].append(folder)
    splits: list[Path] = max(families.values(), key=len, default=[])
    if len(splits) != 1 or len(folders) == 1:
        return splits
    # Beside bus/ and car/, train/ is a class, unless it holds classes itself.
    return splits if _family(splits[0]) == "*" and len(subfolders(splits[0])) > 1 else []


def are_splits_of_one_set(first: Path, second: Path) -> bool:
    return _family(first) is not None and _family(first) == _family(second)


def neighbours(folder: Path) -> list[Path]:
    try:
        return [other for other in subfolders(folder.parent) if other != folder]
    except OSError:
        return []
