"""From what users pass as data to a feed. Nothing is dropped if the ranks pass different data."""

import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from hvdnb.engine.context import note, worker
from hvdnb.errors import UsageError
from hvdnb.training import exchange, tfrecords
from hvdnb.training.data import arrays, feeds, pipelines
from hvdnb.training.data.feeds import Batch, Feed
from hvdnb.training.data.sharding import check_one_order
from hvdnb.training.replicas import weights_of
from hvdnb.values import parse_count

_DEFAULT_BATCH_SIZE = 32


def make_feed(
    model: Any,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    batch_size: int | None = None,
    parse: Any = None,
    shuffled: bool = False,
) -> Feed:
    try:
        rows = parse_count(_DEFAULT_BATCH_SIZE if batch_size is None else batch_size)
    except UsageError as error:
        raise UsageError(f"batch_size: {error}") from None
    is_stream = isinstance(x, tf.data.Dataset | keras.utils.Sequence | Iterator)
    if is_stream and not (y is None and sample_weight is None):
        raise UsageError(
            "A dataset brings its own labels and weights. Leave out y and sample_weight."
        )
    if isinstance(x, tf.data.Dataset):
        return _dataset_feed(x)
    if isinstance(x, keras.utils.Sequence):
        feed = feeds.PyDatasetFeed(x, whole=True)
        return feed if _is_whole(feed.length) else feeds.PyDatasetFeed(x, whole=False)
    if isinstance(x, Iterator):
        _note_generator()
        return feeds.GeneratorFeed(x)
    if y is None and (files := tfrecords.record_files(x)):
        return feeds.RecordFeed(
            files, parse or _image_parser(model), rows, shuffled, _is_whole(files)
        )
    given = (x,) if y is None and sample_weight is None else (x, y, sample_weight)
    data = tuple(map(arrays.as_arrays, given[:2] if sample_weight is None else given))
    return feeds.ArrayFeed(data, rows, _is_whole(arrays.fingerprint(data)))


def _is_whole(mark: Any, sharded_on_purpose: bool = False) -> bool:
    is_whole = all(other == mark for other in exchange.gather(mark))
    if not (is_whole or sharded_on_purpose):
        note(
            "the ranks hold different data, so each is taken to hold its own part. "
            "If it should be the same everywhere, seed what makes it or push it from the notebook."
        )
    return is_whole


def _note_generator() -> None:
    if worker().size > 1:
        note(
            "rank 0 runs the generator and deals out its batches. If each rank generates its own "
            "part, make it a tf.data.Dataset and end it with .shard(1, 0)."
        )


def _dataset_feed(dataset: Any) -> Feed:
    check_one_order(pipelines.seeds_before_sharding(dataset))
    sharded = pipelines.is_sharded(dataset)
    generated = pipelines.is_generated(dataset)
    is_whole = _is_whole(pipelines.fingerprint(dataset), sharded) and not (sharded and generated)
    if not is_whole or worker().size == 1 or pipelines.has_fixed_order(dataset):
        return feeds.DatasetFeed(dataset, is_whole)
    if generated:
        _note_generator()
    return feeds.DealtDatasetFeed(dataset, whole=True)


def _image_parser(model: Any) -> Any:
    shape = getattr(model, "input_shape", None)
    if not (isinstance(shape, tuple) and len(shape) == 4 and all(shape[1:])):
        raise UsageError(
            "TFRecords are read as images of the model's input size, and this model has none. "
            "Pass parse=, a function from one record to (x, y)."
        )
    return functools.partial(tfrecords.parse_image, size=shape[1:3], channels=shape[3])


def split_for_validation(data: tuple[Any, ...], fraction: float) -> tuple[tuple, tuple]:
    """As in Keras, the last rows are held out."""
    if isinstance(data[0], tf.data.Dataset | keras.utils.Sequence | Iterator | str):
        raise UsageError("validation_split works on arrays. Pass validation_data instead.")
    data = tuple(map(arrays.as_arrays, data))
    rows = arrays.count_rows(data)
    cut = int(rows * (1 - fraction))
    if not 0 < cut < rows:
        raise UsageError(f"validation_split={fraction} leaves no rows on one side, out of {rows}.")
    return arrays.take_rows(data, slice(cut)), arrays.take_rows(data, slice(cut, None))


def any_batch(model: Any, own: Batch | None) -> Batch:
    """Builds the model, and returns a batch even on a rank that has none."""
    has_batch = exchange.gather(own is not None)
    if not any(has_batch):
        raise UsageError("The data has no rows. Pass at least one.")
    if not all(has_batch):
        borrowed = exchange.broadcast(own, has_batch.index(True))
        own = borrowed if own is None else own
    assert own is not None
    has_call = type(model).call is not keras.Model.call
    if has_call and not (model.built and weights_of(model)):
        model(arrays.to_tensors(own[0]))
    return own
