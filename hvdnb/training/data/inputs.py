"""From what users pass as data to a feed. Nothing is dropped if the ranks pass different data."""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from hvdnb.config.values import parse_count
from hvdnb.errors import UsageError
from hvdnb.training import settings
from hvdnb.training.argument_types import Data
from hvdnb.training.data import arrays, ownership, tfrecords
from hvdnb.training.data.array_feed import ArrayFeed
from hvdnb.training.data.dataset_feed import DatasetFeed
from hvdnb.training.data.feeds import Feed, Sharing
from hvdnb.training.data.generator_feed import GeneratorFeed, GeneratorState
from hvdnb.training.data.ownership import Request, Use
from hvdnb.training.data.py_dataset_feed import PyDatasetFeed
from hvdnb.training.data.read_ahead import ReadAhead
from hvdnb.training.data.record_feed import RecordFeed
from hvdnb.training.model_state.variable_snapshots import unchanged_variables
from hvdnb.worker import exchange
from hvdnb.worker.context import worker
from hvdnb.worker.rows import is_scipy

_DEFAULT_BATCH_SIZE = 32
STREAMS = (tf.data.Dataset, keras.utils.Sequence, Iterator)
_generators: weakref.WeakKeyDictionary[Any, GeneratorState] = weakref.WeakKeyDictionary()
# Those of `map`, `zip` and itertools take no weak reference.
_other_iterators: deque[tuple[Any, GeneratorState]] = deque(maxlen=4)


def stated_ownership(data: Any) -> str | None:
    """The `data=` argument, checked."""
    if data is None or (isinstance(data, str) and data in ("same", "sharded")):
        return data
    raise UsageError(
        f'data={data!r:.40} is not known. It is "same" if every rank holds all the data, or '
        '"sharded" if each holds its own part. The data itself goes into x and y.'
    )


def make_feed(
    model: Any,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    batch_size: int | None = None,
    parse: Any = None,
    request: Request | None = None,
    shuffled: bool = False,
    leave_untouched: bool = False,
) -> Feed:
    """A collective."""
    try:
        rows = parse_count(_DEFAULT_BATCH_SIZE if batch_size is None else batch_size)
    except UsageError as error:
        raise UsageError(f"batch_size: {error}") from None
    if isinstance(x, STREAMS) and not (y is None and sample_weight is None):
        raise UsageError(
            "A dataset brings its own labels and weights. Leave out y and sample_weight."
        )
    feed: Feed
    if isinstance(x, tf.data.Dataset):
        feed = DatasetFeed(x, leave_untouched)
    elif isinstance(x, keras.utils.Sequence):
        feed = PyDatasetFeed(x)
    elif isinstance(x, Iterator):
        feed = GeneratorFeed(x, _state_of(x))
    elif y is None and (files := tfrecords.record_files(x)):
        if not parse and model is not None:
            tfrecords.note_label_base(files)
        feed = RecordFeed(files, parse or _image_parser(model), rows, shuffled)
    else:
        given = (x,) if y is None and sample_weight is None else (x, y, sample_weight)
        data = tuple(map(arrays.as_arrays, given[:2] if sample_weight is None else given))
        feed = ArrayFeed(data, rows)
        feed.keeps_sparse = _takes_sparse(model, data[0])
    request = request or Request()
    sharing = ownership.decide(feed, request)
    if sharing != Sharing.OWN_PARTS and isinstance(feed, ArrayFeed | RecordFeed):
        feed.batch_size = settings.of_rank_0(batch_size=rows)["batch_size"]
    if isinstance(feed, ArrayFeed):
        feed.length = -(-len(feed.selection) // feed.batch_size)
    feed.share(sharing)
    if isinstance(feed, DatasetFeed) and feed.whole and worker().size > 1 and not leave_untouched:
        feed.split_reading(bool(request.stated), may_reorder=request.use == Use.COUNTING)
    return feed


def _takes_sparse(model: Any, inputs: Any) -> bool:
    """SciPy matrices stay sparse, as in Keras. A model that cannot take that gets them dense."""
    if model is None or not any(map(is_scipy, arrays.leaves_of(inputs))):
        return False
    try:
        with unchanged_variables():
            model(arrays.to_tensors(arrays.take_rows(inputs, slice(2))))
    except Exception:
        return False
    return True


def _state_of(iterator: Any) -> GeneratorState:
    new = GeneratorState(ReadAhead())
    try:
        return _generators.setdefault(iterator, new)
    except TypeError:
        for known, state in _other_iterators:
            if known is iterator:
                return state
        _other_iterators.append((iterator, new))
        return new


def _image_parser(model: Any) -> Callable[[Any], Any]:
    if model is None:  # The records are only counted.
        return lambda record: record
    shape = getattr(model, "input_shape", None)
    if not (isinstance(shape, tuple) and len(shape) == 4 and all(shape[1:])):
        raise UsageError(
            "TFRecords are read as images of the model's input size, and this model has none. "
            "Pass parse=, a function from one record to (x, y)."
        )
    return functools.partial(tfrecords.parse_image, size=shape[1:3], channels=shape[3])


def split_for_validation(feed: Feed, fraction: float, batch_size: int | None) -> tuple[Feed, Feed]:
    """As in Keras, the last rows are held out. Of the same data, they are rank 0's last."""
    if not isinstance(feed, ArrayFeed):
        raise UsageError("validation_split works on arrays. Pass validation_data instead.")
    rows = len(feed.selection)
    cut = int(rows * (1 - fraction))
    if not 0 < cut < rows:
        raise UsageError(f"validation_split={fraction} leaves no rows on one side, out of {rows}.")
    held_out_size = parse_count(batch_size or feed.batch_size)
    if feed.whole:
        held_out_size = settings.of_rank_0(size=held_out_size)["size"]
    training = ArrayFeed(feed.data, feed.batch_size, feed.selection[:cut])
    validation = ArrayFeed(feed.data, held_out_size, feed.selection[cut:])
    for part in (training, validation):
        part.keeps_sparse = feed.keeps_sparse
        part.share(feed.sharing)
    return training, validation


def steps(data: Data, batch_size: int | None = None) -> int:
    """The optimizer steps that `hvdnb.fit` takes in an epoch, for a learning-rate schedule.

    `data` is what the fit gets as `x`, or `(x, y)`. `batch_size` is per worker.
    Call it on every rank.
    """
    worker()
    if isinstance(data, Iterator):
        raise UsageError(
            "A generator can be read only once, so its steps cannot be counted. Work them out "
            "from its rows, and give the fit the same number as steps_per_epoch."
        )
    feed = make_feed(None, data, batch_size=batch_size, shuffled=True, leave_untouched=True)
    if any(exchange.gather(feed.endless)):
        raise UsageError("The dataset repeats forever. Count the steps before .repeat().")
    return feed.count_steps()
