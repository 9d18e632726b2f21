"""Input pipelines that decode JPEGs for a tiny model, written as people write them."""

import functools
import os
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
import timing
from cases import FOLDER_VARIABLE, IMAGES

_SIZE, _BATCH = (64, 64), 32


def _decode(content: Any) -> tuple[Any, Any]:
    image = tf.image.resize(tf.io.decode_jpeg(content, 3), _SIZE)
    return image, tf.strings.length(content) % 2


def _load(path: Any) -> tuple[Any, Any]:
    return _decode(tf.io.read_file(path))


def _dataset(name: str, part: int, parts: int) -> Any:
    """Sharded by hand, before anything is read, if there are several parts."""
    folder, auto = Path(os.environ[FOLDER_VARIABLE]), tf.data.AUTOTUNE
    if name == "image_dataset_from_directory":
        own = folder / "images" if parts == 1 else folder / "images" / "0" / str(part)
        labels = "inferred" if parts == 1 else [0] * (IMAGES // parts)
        return keras.utils.image_dataset_from_directory(
            own, labels, batch_size=_BATCH, image_size=_SIZE, seed=1, verbose=False
        )
    paths = tf.data.Dataset.from_tensor_slices(sorted(map(str, folder.rglob("*.jpg"))))
    records = sorted(map(str, folder.glob("*.tfrecord")))[part::parts]
    paths = paths.shard(parts, part) if parts > 1 else paths
    if name == "shuffle,map":
        rows = paths.shuffle(IMAGES).map(_load)
    elif name == "map,shuffle":
        rows = paths.map(_load, auto).shuffle(256)
    elif name == "TFRecords":
        rows = tf.data.TFRecordDataset(records).shuffle(256).map(_decode, auto)
    else:
        files = tf.data.Dataset.list_files(records)
        rows = files.interleave(tf.data.TFRecordDataset, 4).map(_decode, auto)
    return rows.batch(_BATCH).prefetch(auto)


@functools.cache
def turn(name: str, fit: Any = keras.Model.fit, part: int = 0, parts: int = 1) -> timing.Turn:
    body = [keras.layers.Rescaling(1 / 255), keras.layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input((*_SIZE, 3)), *body, keras.layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    # The second epoch is timed: the first may have been read ahead.
    call = functools.partial(fit, model, _dataset(name, part, parts), epochs=2, verbose=0)
    return timing.timed_epoch(call, IMAGES)
