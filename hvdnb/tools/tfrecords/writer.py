"""Writes a shard. This loads TensorFlow, so only the writing processes import it."""

import os
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from hvdnb.errors import HvdnbError
from hvdnb.tools.tfrecords.images import Jpeg, UnreadableImage, load_jpeg
from hvdnb.tools.tfrecords.manifest import IMAGE_KEY, LABEL_KEY
from hvdnb.tools.tfrecords.shards import LabelledImage, Shard, ShardResult


def write_shard(shard: Shard) -> list[ShardResult]:
    try:
        return list(_write(shard))
    except (tf.errors.OpError, OSError) as error:
        reason = error.message if isinstance(error, tf.errors.OpError) else error
        remedy = "Check the free space and quota of the destination."
        raise HvdnbError(f"A shard could not be written: {reason}. {remedy}") from None


def _write(shard: Shard) -> Iterator[ShardResult]:
    with tf.io.TFRecordWriter(os.fsencode(shard.path)) as records:
        for image in shard.images:
            try:
                jpeg = load_jpeg(Path(image.path))
            except UnreadableImage as error:
                yield ShardResult(image.path, problem=str(error))
            else:
                records.write(_serialize(image, jpeg))
                yield ShardResult(image.path, jpeg.is_reencoded)
    # On disk before it gets its name, so that a power cut leaves no short shard.
    with shard.path.open("rb") as written:
        os.fsync(written.fileno())


def _serialize(image: LabelledImage, jpeg: Jpeg) -> bytes:
    numbers = {
        LABEL_KEY: image.label,
        "image/height": jpeg.height,
        "image/width": jpeg.width,
        "image/channels": 3,
    }
    texts = {
        IMAGE_KEY: jpeg.data,
        "image/format": b"JPEG",
        "image/colorspace": b"RGB",
        "image/filename": os.fsencode(os.path.basename(image.path)),
        "image/class/synset": image.class_name.encode("utf-8", "surrogateescape"),
        "image/class/text": image.class_name.encode("utf-8", "surrogateescape"),
    }
    example = tf.train.Example()
    for key, number in numbers.items():
        example.features.feature[key].int64_list.value.append(number)
    for key, text in texts.items():
        example.features.feature[key].bytes_list.value.append(text)
    # Otherwise the order of the keys differs from process to process.
    return example.SerializeToString(deterministic=True)
