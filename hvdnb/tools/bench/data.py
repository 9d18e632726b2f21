"""Finds the training and the held-out part of a benchmark's TFRecords."""

from dataclasses import dataclass
from pathlib import Path

from hvdnb.tools.tfrecords import manifest
from hvdnb.tools.tfrecords.files import record_files

_HELD_OUT = ("validation", "val", "valid", "test")


@dataclass(frozen=True)
class Records:
    """The TFRecord files that a benchmark reads."""

    training: list[str]
    held_out: list[str]
    held_out_name: str
    # Unknown for files that `hvdnb tfrecords` did not write.
    classes: int | None


def find_records(source: str) -> Records:
    """Without a held-out split, the training data stands in for it."""
    folder = Path(source).expanduser()
    training = folder / "train" if (folder / "train").is_dir() else folder
    held_out = next((folder / name for name in _HELD_OUT if (folder / name).is_dir()), training)
    is_converted = manifest.is_converted(training)
    return Records(
        training=record_files(training) or [],
        held_out=record_files(held_out) or [],
        held_out_name="training" if held_out == training else held_out.name,
        classes=len(manifest.Manifest.read(training).classes) if is_converted else None,
    )
