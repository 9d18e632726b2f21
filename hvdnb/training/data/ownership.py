"""The one rule for data: the ranks hold the same rows, perhaps in another order, or disjoint parts.

The rows decide. They go unread only where it is proven what they would show.
"""

from contextlib import suppress
from dataclasses import dataclass
from enum import Enum

import numpy as np
import tensorflow as tf

from hvdnb.errors import UsageError
from hvdnb.training.data import arrays, hashing, pipeline_digest, pipelines, sharding
from hvdnb.training.data.array_feed import ArrayFeed
from hvdnb.training.data.arrays import as_batch
from hvdnb.training.data.comparison import Comparison, compare, count_leaked, order_of_rank_0
from hvdnb.training.data.dataset_feed import DatasetFeed
from hvdnb.training.data.feeds import Feed, Sharing
from hvdnb.training.data.generator_feed import GeneratorFeed
from hvdnb.training.data.hashing import RowHashes
from hvdnb.training.data.near_copies import hold_near_copies
from hvdnb.training.data.py_dataset_feed import PyDatasetFeed
from hvdnb.training.data.read_ahead import hash_batches, up_to
from hvdnb.training.data.record_feed import RecordFeed
from hvdnb.worker import exchange
from hvdnb.worker.context import note, worker
from hvdnb.worker.sharding import origin_of

# Of a stream that is not read to its end, no fewer and no more batches are compared.
_FEWEST_BATCHES, _MOST_BATCHES = 64, 1024
_SOURCE_ROWS_AT_ONCE = 1024
_REREAD_ROWS = 32
_SETTLE_IT = (
    'Pass data="same" if every rank holds all the data, or data="sharded" if each holds its own '
    "part."
)
_LEAK = (
    "An unseeded split does this: each rank draws its own, so that validation and test rows leak "
    "into training. Seed the split (random_state=0, or `%hvd start --seed 0`), or make it in the "
    'notebook and push it. data="same" uses rank 0\'s rows alone, and data="sharded" takes the '
    "parts as they are."
)


class Use(Enum):
    """What the rows are wanted for."""

    # Training and evaluation, in which each must count once.
    COUNTING = 1
    # Predictions, which each rank wants in the order of its own rows.
    OWN_ORDER = 2
    # All rows in one place, where a row that two ranks hold does no harm.
    JOINING = 3


@dataclass(frozen=True)
class Request:
    """What the caller knows."""

    use: Use = Use.COUNTING
    # "same" or "sharded", if the user has said so.
    stated: str | None = None
    # If only so many steps will be taken, in an epoch and in all.
    steps: int | None = None
    epochs: int = 1
    # Whether rows that are not the same on all ranks are parts, without a doubt.
    presumes_parts: bool = False


@dataclass(frozen=True)
class _Source:
    """What is known of the data beside its rows."""

    # Whether reading it again may give other rows, and whether it surely does.
    may_vary: bool = False
    varies: bool = False
    # Whether it is made alike on all ranks, as far as that can be seen.
    looks_alike: bool = False
    is_sharded_on_purpose: bool = False


def decide(feed: Feed, request: Request) -> Sharing:
    """A collective."""
    if worker().size == 1:
        return Sharing.IN_TURN
    if len(set(exchange.gather((type(feed).__name__, request.stated)))) > 1:
        raise UsageError(
            "The ranks pass different kinds of data, or a different data=. Make the same call on "
            "every rank; one without rows can pass empty arrays or dataset.take(0)."
        )
    if request.stated == "sharded":
        return Sharing.OWN_PARTS
    if isinstance(feed, ArrayFeed):
        return _of_arrays(feed, request)
    if isinstance(feed, DatasetFeed):
        return _of_pipeline(feed, request)
    if isinstance(feed, PyDatasetFeed):
        return _of_py_dataset(feed, request)
    if isinstance(feed, GeneratorFeed):
        return _of_generator(feed, request)
    assert isinstance(feed, RecordFeed)
    return _of_records(feed, request)


def _limit(feed: Feed, request: Request) -> int | None:
    """How many batches to compare: all, unless the call itself would never get to the end."""
    if request.steps is None and not feed.endless:
        return None
    in_epoch = (request.steps or 0) * worker().size
    if feed.length is not None and feed.length <= max(in_epoch * request.epochs, _MOST_BATCHES):
        return None
    return min(max(in_epoch, _FEWEST_BATCHES), _MOST_BATCHES)


def _of_arrays(feed: ArrayFeed, request: Request) -> Sharing:
    leaves = arrays.leaves_of(feed.data)
    origins = [origin_of(leaf) for leaf in leaves]
    are_parts = all(exchange.gather(all(origin is not None for origin in origins)))
    if (
        are_parts
        and not request.stated
        and exchange.is_alike(tuple(map(hashing.identity, origins)))
    ):
        return Sharing.OWN_PARTS
    if exchange.is_alike(tuple(leaf.shape[0] for leaf in leaves)) and exchange.is_alike(
        tuple(map(hashing.identity, leaves))
    ):
        return Sharing.IN_TURN
    feed.hashes = RowHashes.of(feed.data)
    found = compare(feed.hashes)
    if found.has_same_rows:
        if request.use == Use.OWN_ORDER and not found.is_identical:
            return Sharing.OWN_PARTS
        feed.selection = order_of_rank_0(feed.hashes.rows)
        return Sharing.IN_TURN
    if request.stated:
        note('the ranks hold different rows. As data="same" asks, rank 0\'s are used.')
        return Sharing.FROM_RANK_0
    may_be_copies = request.use == Use.COUNTING and not (
        _parts_overlap(found) or found.has_same_inputs
    )
    if may_be_copies and len(set(found.counts)) == 1 and hold_near_copies(feed.data):
        note(
            "most rows have a near copy on another rank. That happens when each rank adds its own "
            "noise, or scales the data after an unseeded split. Each copy counts as a row of its "
            "own, and validation rows may leak into training. Seed that code (`%hvd start --seed "
            f"0`), or push the data from the notebook. {_SETTLE_IT}"
        )
        return Sharing.OWN_PARTS
    return _rule(found, request, _Source())


def _of_pipeline(feed: DatasetFeed, request: Request) -> Sharing:
    dataset, spans_hosts = feed.dataset, exchange.spans_hosts()
    digests = exchange.gather(pipeline_digest.describe(dataset, spans_hosts))
    has_one_content = len({digest.content for digest in digests}) == 1
    is_proven = has_one_content and all(digest.is_complete for digest in digests)
    shards = [[shard for shard in digest.shards if shard[0] > 1] for digest in digests]
    has_same_shards = all(own == shards[0] for own in shards)
    # A cache in a file may hold anything, and one rank's is enough.
    facts = pipelines.has_fixed_order(dataset), pipelines.has_file_cache(dataset)
    has_fixed_order, has_file_cache = zip(*exchange.gather(facts), strict=True)
    may_take_turns = all(has_fixed_order) and not any(has_file_cache)
    if is_proven and has_same_shards:
        feed.is_proven = True
        if request.use == Use.OWN_ORDER and not request.stated and _has_own_order(dataset):
            return Sharing.OWN_PARTS
        return Sharing.IN_TURN if may_take_turns else Sharing.FROM_RANK_0
    if request.stated:
        return Sharing.FROM_RANK_0
    if not has_same_shards:
        sharding.check_one_order(pipelines.seeds_before_sharding(dataset))
    is_partition = sorted(shards) == [[(len(shards), index)] for index in range(len(shards))]
    is_sharded = is_proven and is_partition and not any(has_file_cache)
    if is_sharded and all(exchange.gather(pipelines.is_sharded_in_one_order(dataset))):
        return Sharing.OWN_PARTS

    plain_arrays = pipelines.plain_arrays(dataset)
    if all(exchange.gather(plain_arrays is not None)):
        hashes = RowHashes.of(plain_arrays or ())
        if not (found := compare(hashes)).has_same_rows:
            feed.hashes = hashes
            return _rule(found, request, _Source())

    is_on_purpose = all(digest.shards for digest in digests)
    facts = pipelines.draws_at_random(dataset), pipelines.is_generated(dataset)
    is_random, is_generated = map(any, zip(*exchange.gather(facts), strict=True))
    is_endless = any(exchange.gather(feed.endless))
    sources = _compare_sources(feed, request, even_if_costly=is_random or is_endless)
    if sources and sources.has_same_rows:
        stages = pipeline_digest.describe(dataset, spans_hosts, pipelines.source_of(dataset))
        if exchange.is_alike(stages) and stages.is_complete:
            return Sharing.OWN_PARTS if request.use == Use.OWN_ORDER else Sharing.FROM_RANK_0
    elif sources and (is_random or is_endless):
        # The rows themselves are new at each reading, or have no end.
        return _rule(sources, request, _Source(is_sharded_on_purpose=is_on_purpose))

    found = compare(feed.read_ahead(_limit(feed, request)))
    if found.is_identical:
        return Sharing.IN_TURN if may_take_turns else Sharing.FROM_RANK_0
    varies = is_random
    if not (varies or found.has_same_rows) and found.is_complete:
        varies = _gives_other_rows(feed)
    if varies and sources and not sources.has_same_rows:
        return _rule(sources, request, _Source(is_sharded_on_purpose=is_on_purpose))
    looks_alike = has_one_content and not is_on_purpose
    may_vary = varies or (is_generated and not found.is_complete)
    return _rule(found, request, _Source(may_vary, varies, looks_alike, is_on_purpose))


def _has_own_order(dataset: object) -> bool:
    """Whether a rank's shuffles give it an order of its own, which it can read again."""
    has_one_seed = exchange.is_alike(tuple(pipelines.shuffle_seeds(dataset)))
    return any(exchange.gather(pipelines.is_shuffled_once_unseeded(dataset))) or not has_one_seed


def _compare_sources(
    feed: DatasetFeed, request: Request, even_if_costly: bool
) -> Comparison | None:
    """The rows before the last stages, such as the names of the files that a map decodes."""
    source = pipelines.source_of(feed.dataset)
    specs = tf.nest.flatten(source.element_spec)
    is_cheap = not any(map(pipelines.graphs_of, pipelines.nodes(source)))
    is_readable = (
        source is not feed.dataset
        and all(isinstance(spec, tf.TensorSpec) for spec in specs)
        and source.cardinality() != tf.data.INFINITE_CARDINALITY
        and not pipelines.is_generated(source)
        and not pipelines.draws_at_random(source)
    )
    if not all(exchange.gather(is_readable and (is_cheap or even_if_costly))):
        return None
    is_even = all(spec.shape.is_fully_defined() for spec in specs)
    at_once = _SOURCE_ROWS_AT_ONCE if is_even and is_cheap else 1
    rows = pipelines.tuned(pipelines.detached(source).batch(at_once))
    # One that ends in a filter or an interleave may be endless without knowing it.
    is_finite = source.cardinality() >= 0 or request.steps is None
    limit = None if is_finite else _MOST_BATCHES * _FEWEST_BATCHES
    return compare(hash_batches(map(as_batch, rows), limit))


def _gives_other_rows(feed: Feed) -> bool:
    """Whether a second reading on some rank has rows that the first had not."""
    assert feed.hashes
    again = RowHashes()
    with suppress(Exception):  # Some data can be read only once.
        for batch in up_to(_REREAD_ROWS, feed.look()):
            again.add(batch)
    return any(exchange.gather(not np.isin(again.rows, feed.hashes.rows).all()))


def _of_py_dataset(feed: PyDatasetFeed, request: Request) -> Sharing:
    has_one_length = exchange.is_alike(feed.length)
    if request.stated:  # Each pass looks whether the ranks can take turns.
        return Sharing.IN_TURN if has_one_length else Sharing.FROM_RANK_0
    found = compare(feed.read_ahead(_limit(feed, request)))
    if found.is_identical:
        return Sharing.IN_TURN
    varies = found.is_complete and not found.has_same_rows and _gives_other_rows(feed)
    return _rule(found, request, _Source(varies, varies, looks_alike=has_one_length))


def _of_generator(feed: GeneratorFeed, request: Request) -> Sharing:
    if request.stated:
        return Sharing.FROM_RANK_0
    if exchange.is_alike(feed.state.sharing) and feed.state.sharing:
        return feed.state.sharing
    found = compare(feed.read_ahead(_limit(feed, request)))
    if found.is_identical:
        return Sharing.FROM_RANK_0
    return _rule(found, request, _Source(may_vary=True, looks_alike=True))


def _of_records(feed: RecordFeed, request: Request) -> Sharing:
    has_same_names = exchange.is_alike(tuple(feed.files))
    has_same_folders = exchange.is_alike(
        pipeline_digest.folders_digest(feed.files, exchange.spans_hosts())
    )
    if has_same_names and (has_same_folders or request.stated):
        return Sharing.IN_TURN
    if request.stated:
        return Sharing.FROM_RANK_0
    hashes = feed.read_ahead(_limit(feed, request))
    found = compare(hashes)
    if found.is_identical and has_same_names:  # Copies on each host's own disk.
        feed.length = feed.own_rows = None
        return Sharing.IN_TURN
    return _rule(found, request, _Source())


def _rule(found: Comparison, request: Request, source: _Source) -> Sharing:
    """For rows that are not simply the same ones in the same order."""
    if request.use == Use.OWN_ORDER and not found.is_identical:
        return Sharing.OWN_PARTS
    if found.has_same_rows:
        return Sharing.FROM_RANK_0
    if request.presumes_parts:
        return Sharing.OWN_PARTS
    has_equal_counts = len(set(found.counts)) == 1
    if source.looks_alike and has_equal_counts and _only_drops_its_remainder(found):
        return Sharing.FROM_RANK_0
    if not found.is_complete:
        return _rule_on_a_beginning(found, request, source)
    if found.has_same_inputs and not source.is_sharded_on_purpose:
        return _assume_same("the ranks hold the same inputs, with other labels or weights")
    has_same_labels = source.may_vary and found.has_same_column
    may_be_augmented = has_same_labels or (source.varies and source.looks_alike)
    if has_equal_counts and may_be_augmented and not source.is_sharded_on_purpose:
        return _assume_same("its rows differ by rank, as with random augmentation")
    if request.use == Use.COUNTING and _parts_overlap(found):
        if source.looks_alike and has_equal_counts:
            return _assume_same(f"{_describe_overlap(found)}, as after an unseeded split")
        raise UsageError(
            f"The ranks hold neither the same data nor separate parts: {_describe_overlap(found)}, "
            f"and would count more than once. {_LEAK}"
        )
    if request.use == Use.COUNTING and not source.is_sharded_on_purpose:
        _note_parts(found)
    return Sharing.OWN_PARTS


def _only_drops_its_remainder(found: Comparison) -> bool:
    """Shuffled and cut to full batches, each rank lacks a few other rows of the same data."""
    size = found.batch_size
    return bool(size and found.most_unknown_to_first < size and found.counts[0] >= 2 * size)


def _rule_on_a_beginning(found: Comparison, request: Request, source: _Source) -> Sharing:
    if source.is_sharded_on_purpose:
        return Sharing.OWN_PARTS
    is_meant_to_end = request.steps is None
    if source.looks_alike and (is_meant_to_end or _parts_overlap(found)):
        return _assume_same(
            "it cannot be read to its end beforehand, and begins differently by rank"
        )
    _note_parts(found)
    return Sharing.OWN_PARTS


def _parts_overlap(found: Comparison) -> bool:
    """Beyond the data's own duplicates, and the row that `shard(even=True)` repeats."""
    others = worker().size - 1
    explained = 2 * others * max(1, found.repeated)
    return found.shared > explained and found.shared >= 0.05 * sum(found.counts)


def _describe_overlap(found: Comparison) -> str:
    return f"{found.shared:,} of the ranks' {sum(found.counts):,} rows overlap with another rank's"


def _assume_same(reason: str) -> Sharing:
    note(
        f"cannot tell whether the ranks hold the same data: {reason}. Only rank 0's rows are "
        f"used, so if each rank holds its own part, the other parts are left out. {_SETTLE_IT}"
    )
    return Sharing.FROM_RANK_0


def _note_parts(found: Comparison) -> None:
    overlap = f"{_describe_overlap(found)}, and count once for each. " if found.shared else ""
    note(
        f"the ranks hold different data, so each is taken to hold its own part. {overlap}"
        "If all ranks were meant to hold the same data, rows now count more than once. Then seed "
        "the code that makes the data, or push it from the notebook. "
        'If they are parts, pass data="sharded" to turn this note off.'
    )


def check_no_leak(training: Feed, validation: Feed) -> None:
    """A collective. Small parts can be disjoint by chance, and still hold each other's held-out
    rows."""
    if validation.whole:
        return
    if not all(exchange.gather(bool(training.hashes and validation.hashes))):
        return
    assert training.hashes and validation.hashes
    rows, by_own_rank, by_any_rank = count_leaked(training.hashes.rows, validation.hashes.rows)
    if by_own_rank == 0 and by_any_rank >= max(2, 0.25 * rows):
        raise UsageError(
            f"{by_any_rank:,} of the {rows:,} validation rows are trained on by another rank. "
            + _LEAK
        )
