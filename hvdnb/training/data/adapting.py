"""`hvdnb.adapt`: a preprocessing layer learns from all ranks' rows, and alike on each."""

import pickle
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import keras
import numpy as np
import tensorflow as tf

from hvdnb.errors import UsageError
from hvdnb.training.argument_types import Data
from hvdnb.training.data import arrays, ownership
from hvdnb.training.data.array_feed import ArrayFeed
from hvdnb.training.data.dataset_feed import DatasetFeed
from hvdnb.training.data.feeds import Feed, Position, Sharing
from hvdnb.training.data.inputs import STREAMS, make_feed
from hvdnb.training.data.ownership import Request, Use
from hvdnb.worker import exchange
from hvdnb.worker.context import worker

_ROUND_BYTES = 16 * 1024**2


def adapt(layer: keras.layers.Layer, data: Data) -> None:
    """`layer.adapt(data)` over the rows of all ranks. Call it on every rank.

    The ranks may hold the same data or their own parts. Afterwards their layers are equal.
    """
    if worker().size == 1 and hasattr(layer, "adapt"):
        layer.adapt(data)
        return
    if not hasattr(layer, "adapt"):
        raise UsageError(
            "hvdnb.adapt takes a layer that can adapt, such as Normalization, StringLookup or "
            "TextVectorization, and then the data."
        )
    if isinstance(data, STREAMS):
        _adapt_to_stream(layer, data)
    else:
        _adapt_to_array(layer, data)


def _adapt_to_array(layer: Any, data: Any) -> None:
    array = arrays.as_arrays(data)
    if isinstance(array, tuple):  # A list of batches.
        array = np.concatenate(array)
    if isinstance(array, np.ndarray) and array.dtype.kind in "US":
        array = array.astype(object)  # The ranks' longest words differ.
    rows = 1 + _ROUND_BYTES // max(1, arrays.size_in_bytes(arrays.take_rows(array, slice(1))))
    feed = ArrayFeed((array,), max(exchange.gather(rows)))
    feed.share(ownership.decide(feed, Request(Use.JOINING)))
    if feed.sharing == Sharing.IN_TURN:
        layer.adapt(
            array
            if feed.hashes is None
            else arrays.take_rows(array, arrays.as_index(feed.selection))
        )
        return
    by_rank = zip(*_rounds(feed), strict=True)
    parts = [batch[0] for batches in by_rank for batch in batches if batch is not None]
    if not parts:
        raise UsageError("The data has no rows. Pass at least one.")
    layer.adapt(np.concatenate(parts) if isinstance(array, np.ndarray) else tf.concat(parts, 0))


def _adapt_to_stream(layer: Any, data: Any) -> None:
    if isinstance(data, tf.data.Dataset):
        specs = tf.nest.flatten(data.element_spec)
        # Keras takes single words and numbers, and for Normalization also single rows.
        is_row = specs[0].shape.rank == 0 or (specs[0].shape.rank == 1 and hasattr(layer, "axis"))
        data = data.batch(128) if is_row else data
    feed = make_feed(None, data, request=Request(Use.JOINING), leave_untouched=True)
    if any(exchange.gather(feed.endless)):
        raise UsageError("The dataset repeats forever. Adapt before .repeat(), or use .take(N).")
    if feed.sharing == Sharing.IN_TURN and isinstance(feed, DatasetFeed):
        layer.adapt(data)
        return
    # On disk, since it may be far more than fits into memory.
    with tempfile.TemporaryFile() as spool:
        spec = None
        for batches in _rounds(feed):
            for batch in filter(None, batches):
                inputs = arrays.to_tensors(batch[0])
                own = tf.type_spec_from_value(inputs)._unbatch()._batch(None)
                spec = own if spec is None else spec.most_specific_common_supertype([own])
                pickle.dump(inputs, spool)
        if spec is None:
            raise UsageError("The data has no rows. Pass at least one.")
        layer.adapt(tf.data.Dataset.from_generator(lambda: _load(spool), output_signature=spec))


def _rounds(feed: Feed) -> Iterator[list[Any]]:
    """Every rank's next batch, or None, on every rank."""
    own = feed.batches(Position(), None)
    while any(batches := exchange.gather(next(own, None))):
        yield batches


def _load(spool: IO[bytes]) -> Iterator[Any]:
    end = spool.seek(0, 2)
    spool.seek(0)
    while spool.tell() < end:
        yield pickle.load(spool)
