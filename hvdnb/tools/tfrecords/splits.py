"""A source folder as named splits of labelled images."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hvdnb.errors import UsageError
from hvdnb.tools.tfrecords import folders, manifest
from hvdnb.tools.tfrecords.folders import Listing
from hvdnb.tools.tfrecords.labels import Labels, read_labels
from hvdnb.tools.tfrecords.tables import TextFile


class Skipped(NamedTuple):
    """An image that is left out, and why."""

    path: str
    reason: str

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


@dataclass
class DataSplit:
    """The images of one split, such as `train`, with their classes."""

    # Its folder within the destination; empty when the source has no splits.
    name: str
    folder: Path
    classes: set[str]
    # The class of each image, by path in sorted order.
    images: dict[str, str] = field(default_factory=dict)
    unlabelled: list[Skipped] = field(default_factory=list)


def find_splits(
    source: Path, label_file: Path | None, note: Callable[[str], None], encoding: str | None = None
) -> list[DataSplit]:
    listings = _list_source(source, label_file, note)
    has_splits = listings[0].folder != source
    flat = [each for each in listings if not each.has_class_folders()]
    if label_file and not has_splits:
        flat = listings
    if label_file and not flat:
        raise UsageError(
            f"Every split of {source} has class folders, so {label_file} would not be used. "
            "Leave out --labels, or convert the one folder that it describes."
        )
    labels = (
        read_labels(TextFile(label_file, encoding), flat, note) if label_file else Labels({}, set())
    )
    splits = []
    for listing in listings:
        name = listing.folder.name if has_splits else ""
        if listing in flat:
            split = _from_labels(name, listing, labels)
        else:
            split = _from_class_folders(name, listing, note)
        if split.images:
            splits.append(split)
        elif folders.is_test_split(listing.folder) and (splits or listing is not listings[-1]):
            note(f"{listing.folder} is left out, as its images have no labels.")
        else:
            raise UsageError(
                f"The images in {listing.folder} have no labels. Put them in one folder per "
                "class, or pass a file that labels them with --labels FILE."
            )
    return splits


def _list_source(
    source: Path, label_file: Path | None, note: Callable[[str], None]
) -> list[Listing]:
    if not source.is_dir():
        raise UsageError(f"{source} is not a folder. Give the folder that holds the images.")
    split_folders = folders.split_folders(source)
    listings = [folders.list_files(folder) for folder in split_folders or [source]]
    if not any(listing.images for listing in listings):
        raise UsageError(
            f"{source} holds no images, such as .jpg or .png files. "
            "Check the path, and unpack archives first."
        )
    ignored = [each.folder / other for each in listings for other in each.others]
    ignored = [path for path in ignored if not (label_file and path == label_file.absolute())]
    if ignored:
        note(f"Files ignored for want of an image suffix: {len(ignored)}, such as {ignored[0]}.")
    listings = [listing for listing in listings if listing.images]
    if split_folders:
        used = [listing.folder for listing in listings]
        for folder in folders.subfolders(source):
            if folder not in used:
                note(f"{folder} is left out, as it is not a split with images.")
    return listings


def _from_labels(name: str, listing: Listing, labels: Labels) -> DataSplit:
    split = DataSplit(name, listing.folder, labels.classes)
    for image in listing.images:
        path = os.path.join(listing.folder, image)
        if path in labels.by_path:
            split.images[path] = labels.by_path[path]
        else:
            split.unlabelled.append(Skipped(path, "no label in the label file"))
    return split


def _from_class_folders(name: str, listing: Listing, note: Callable[[str], None]) -> DataSplit:
    split = DataSplit(name, listing.folder, class_folder_names(listing.folder))
    for image in listing.images:
        path = os.path.join(listing.folder, image)
        if "/" in image:
            split.images[path] = folders.composed(image.partition("/")[0])
        else:
            split.unlabelled.append(Skipped(path, "not in a class folder"))
    if empty := sorted(split.classes - set(split.images.values())):
        note(f"Empty folders in {listing.folder} count as classes: {', '.join(empty[:5])}.")
    return split


def class_folder_names(folder: Path) -> set[str]:
    found = folders.subfolders(folder)
    return {folders.composed(each.name) for each in found if not manifest.is_converted(each)}
