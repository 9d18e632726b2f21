"""Dealing shuffled images out to shards."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hvdnb.tools.tfrecords.splits import DataSplit

# Enough files for each rank of a small cluster to have its own.
_FEWEST_SHARDS = 16
_MOST_IMAGES_PER_SHARD = 2048


class LabelledImage(NamedTuple):
    """An image file with its class."""

    path: str
    label: int
    class_name: str


class Shard(NamedTuple):
    """One TFRecord file, and the images that go into it."""

    path: Path
    images: list[LabelledImage]


class ShardResult(NamedTuple):
    """What became of one image. `problem` says why it could not be read, if so."""

    path: str
    is_reencoded: bool = False
    problem: str = ""


def default_shard_count(images: int) -> int:
    """A power of two, which the usual numbers of ranks divide."""
    count = _FEWEST_SHARDS
    while count * _MOST_IMAGES_PER_SHARD < images:
        count *= 2
    return count


def deal(
    split: DataSplit, classes: Sequence[str], folder: Path, count: int | None, seed: int
) -> list[Shard]:
    labels = {name: label for label, name in enumerate(classes)}
    images = [LabelledImage(path, labels[name], name) for path, name in split.images.items()]
    # A shuffle buffer cannot make up for shards that hold one class each.
    random.Random(seed).shuffle(images)
    count = min(count or default_shard_count(len(images)), len(images))
    prefix = split.folder.name.lstrip(".") or "images"
    return [
        Shard(folder / f"{prefix}-{index:05}-of-{count:05}.tfrecord", images[index::count])
        for index in range(count)
    ]
