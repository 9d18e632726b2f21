"""Reading TFRecord files, each record on exactly one rank."""

import functools
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from hvdnb.config.values import parse_count
from hvdnb.errors import UsageError
from hvdnb.tools.tfrecords.files import record_files
from hvdnb.tools.tfrecords.manifest import IMAGE_KEY, LABEL_KEY
from hvdnb.worker.context import note, worker

__all__ = ["parse_image", "read_tfrecords", "record_files", "records_of_rank"]

_FEATURES = {
    IMAGE_KEY: tf.io.FixedLenFeature([], tf.string),
    LABEL_KEY: tf.io.FixedLenFeature([], tf.int64),
}
# Records are shuffled while still encoded, when they are small.
_SHUFFLE_BUFFER = 4096
_FILES_AT_ONCE = 8


def parse_image(
    record: tf.Tensor, size: tuple[int, int], channels: int = 3, label_offset: int = 0
) -> tuple[tf.Tensor, tf.Tensor]:
    """A float32 image in 0..255, stretched to `size` (height, width), and its int64 label."""
    if channels not in (1, 3):
        raise UsageError(
            f"Images are read with 1 or 3 channels, last in the shape, not with {channels}. "
            "Pass parse=, a function from one record to (x, y)."
        )
    features = tf.io.parse_single_example(record, _FEATURES)
    image = tf.io.decode_image(features[IMAGE_KEY], channels=channels, expand_animations=False)
    return tf.image.resize(image, size), features[LABEL_KEY] + label_offset


def note_label_base(files: Sequence[str]) -> None:
    """Shards are named so by TensorFlow's ImageNet scripts, and not by `hvdnb tfrecords`."""
    if any(re.search(r"-[0-9]+-of-[0-9]+$", file) for file in files):
        note(
            "these records may count their labels from 1, as TensorFlow's ImageNet scripts do. If "
            "so, read them with hvdnb.read_tfrecords(..., label_offset=-1); if not, with 0."
        )


def read_tfrecords(
    source: object,
    *,
    image_size: tuple[int, int] = (224, 224),
    parse: Callable[[tf.Tensor], Any] | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    label_offset: int | None = None,
) -> tf.data.Dataset:
    """This rank's examples, unbatched: (image, label), or what `parse` makes of each record.

    `source` is a folder written by `hvdnb tfrecords`, a glob, a path or a list of paths.
    `label_offset` is added to each label: -1 for records that count their classes from 1.
    """
    files = record_files(source)
    if not files:
        raise UsageError(
            f"{source!r:.80} names no TFRecord files. Pass a folder written by "
            "`hvdnb tfrecords`, a glob, or a list of files that exist."
        )
    if label_offset is not None and (parse or not isinstance(label_offset, numbers.Integral)):
        raise UsageError(
            f"label_offset={label_offset!r} cannot be used. Give a whole number. With parse=, add "
            "the offset inside that function."
        )
    if not parse:
        if label_offset is None:
            note_label_base(files)
        size = _checked_size(image_size)
        parse = functools.partial(parse_image, size=size, label_offset=label_offset or 0)
    records = records_of_rank(files, worker().rank, worker().size, shuffle=shuffle, seed=seed)
    threads = tf.config.threading.get_intra_op_parallelism_threads() or 1
    return records.map(parse, num_parallel_calls=threads)


def _checked_size(size: Any) -> tuple[int, int]:
    try:
        height, width = map(parse_count, () if isinstance(size, str) else size)
    except (TypeError, ValueError):
        raise UsageError(
            f"image_size={size!r} is not a height and a width. Write it like (224, 224)."
        ) from None
    return height, width


def records_of_rank(
    files: Sequence[str], rank: int, size: int, *, shuffle: bool = False, seed: int | None = None
) -> tf.data.Dataset:
    """Splits before it shuffles, so that the ranks need not agree on a seed."""
    # Ranks would otherwise go through their parts in the same pattern.
    seed = None if seed is None else seed * size + rank
    names = tf.data.Dataset.from_tensor_slices(list(files))
    if len(files) < size:
        records = names.flat_map(tf.data.TFRecordDataset).shard(size, rank)
    elif shuffle:
        own = names.shard(size, rank).shuffle(len(files), seed=seed)
        records = own.interleave(tf.data.TFRecordDataset, cycle_length=_FILES_AT_ONCE)
    else:
        records = names.shard(size, rank).flat_map(tf.data.TFRecordDataset)
    if shuffle:
        records = records.shuffle(_SHUFFLE_BUFFER, seed=seed)
    options = tf.data.Options()
    # With autotuning on, ending an iterator can block for seconds.
    options.autotune.enabled = False
    return records.with_options(options)
