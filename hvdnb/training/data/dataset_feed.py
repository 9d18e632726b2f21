"""Feeds the ranks from a batched tf.data pipeline."""

import secrets
from collections.abc import Iterator
from itertools import islice
from typing import Any

import tensorflow as tf

from hvdnb.training.data import hashing, pipeline_digest, pipelines, split_choice, stages
from hvdnb.training.data.arrays import Batch, as_batch
from hvdnb.training.data.feeds import Feed, Position, Sharing, first_and_last
from hvdnb.training.data.hashing import RowHashes
from hvdnb.training.data.read_ahead import ReadAhead, hash_batches
from hvdnb.training.data.splits import ByParts, Order, Split
from hvdnb.worker import exchange
from hvdnb.worker.context import note, worker


class DatasetFeed(Feed):
    """If all ranks hold the pipeline, each runs a rewritten one that gives only its own batches."""

    # Whether the ranks' pipelines are known to be made alike, apart from their seeds.
    is_proven = False

    def __init__(self, dataset: Any, leave_untouched: bool) -> None:
        self.dataset = dataset
        self._whole = pipelines.detached(dataset) if leave_untouched else dataset
        self._passes = 0
        self._split: Split | None = None
        self._next_order = Order(0, 0)
        self._first_pass: Iterator[Batch] | None = None
        cardinality = int(dataset.cardinality())
        self.length = cardinality if cardinality >= 0 else None
        self.endless = cardinality == tf.data.INFINITE_CARDINALITY
        self.own_rows = pipelines.count_rows(dataset)

    def read_ahead(self, limit: int | None) -> RowHashes:
        ahead, batches = ReadAhead(), self._elements(Position())
        hashes = ahead.fill(batches, limit)
        self._first_pass = ahead.replay(batches)
        if ahead.is_full and limit is None and not pipelines.is_generated(self.dataset):
            if pipelines.has_file_cache(self.dataset):  # It takes one writer at a time.
                self._first_pass, batches = None, iter(())
            hashes = hash_batches(self.look())
        return self._learn_length(hashes)

    def look(self) -> Iterator[Batch]:
        return map(as_batch, pipelines.tuned(pipelines.detached(self.dataset)))

    def share(self, sharing: Sharing) -> None:
        super().share(sharing)
        if sharing == Sharing.FROM_RANK_0 and worker().rank:
            self._first_pass = None

    def split_reading(self, is_stated: bool, may_reorder: bool) -> None:
        """A collective, once it is known that all ranks hold the same rows."""
        is_identical = self.sharing == Sharing.IN_TURN
        digest = self.hashes and hashing.unordered_digest(self.hashes.rows)
        has_same_rows = exchange.is_alike(digest) and digest is not None
        known = split_choice.Knowledge(
            is_identical, self.is_proven, has_same_rows, is_stated, may_reorder
        )
        self._split = split_choice.choose(self.dataset, known)
        if self._split is None:
            self._note_unsplit()
            return
        passes = split_choice.memory_of(self.dataset).passes
        self._next_order = exchange.broadcast(Order(passes, secrets.randbits(31)))
        if not is_identical:
            self._first_pass = None

    @property
    def origin(self) -> str:
        return (Sharing.IN_TURN if self._split else self.sharing).value

    @property
    def parts(self) -> int:
        return worker().size if isinstance(self._split, ByParts) else 0

    def begin(self, position: Position) -> None:
        if self._split and not position.steps:
            position.parts = self.parts
            # The first fit on a dataset is the one that a resumed fit has to match.
            position.shuffles = max(position.number, self._next_order.number)

    def batches(self, position: Position, seed: int | None) -> Iterator[Batch]:
        # A pass that began whole, in an older checkpoint or on one worker, has to end that way.
        began_whole = position.steps and position.parts != self.parts
        has_first_pass = self._first_pass and position.number == 0
        if self._split is None or began_whole or has_first_pass:
            return super().batches(position, seed)
        number = position.shuffles
        if number is None:
            number = position.number if position.steps else self._next_order.number
        self._next_order = Order(number + 1, self._next_order.seed)
        split_choice.memory_of(self.dataset).passes = number + 1
        order = Order(number, self._next_order.seed if seed is None else seed)
        own = self._split.own_batches(order, position.steps if self.parts else position.batches)
        options = self.dataset.options()
        batches = map(as_batch, pipelines.tuned(own.prefetch(2).with_options(options)))
        return self._prepared(batches)

    def _note_unsplit(self) -> None:
        nodes, memory = pipelines.nodes(self.dataset), split_choice.memory_of(self.dataset)
        is_costly = any(stages.decodes(node) or stages.reads_files(node) for node in nodes)
        if is_costly and not memory.was_noted:
            memory.was_noted = True
            reading = "rank 0 reads this pipeline for all ranks"
            if self.sharing == Sharing.IN_TURN:
                reading = "every rank reads all of this pipeline"
            note(
                f"{reading}, so more workers do not make its input faster. If the input is slow, "
                "give each rank its own part before the decoding: hvdnb.shard(file_names)."
            )

    def _may_read_ahead(self) -> bool:
        return not pipelines.is_generated(self.dataset)

    def own_digest(self) -> int | None:
        return pipeline_digest.sources_digest(self.dataset)

    def _batch_sizes(self) -> tuple[int, int] | None:
        if self.own_rows and (size := pipelines.batch_size(self.dataset)):
            return first_and_last(self.own_rows, size)
        return super()._batch_sizes()

    def _read(self, position: Position, seed: int | None, turn: int, of: int) -> Iterator[Batch]:
        return islice(self._elements(position), self._done(position) + turn, None, of)

    def _elements(self, position: Position) -> Iterator[Batch]:
        first_pass, self._first_pass = self._first_pass, None
        if first_pass and position.number == 0:
            return first_pass
        del first_pass
        # Each iterator reshuffles, so a resumed fit has to open as many as the first run did.
        ahead = worker().size if self.sharing == Sharing.FROM_RANK_0 else 2
        tuned = pipelines.tuned(pipelines.prefetched(self._whole, ahead))
        for _ in range(position.number - self._passes):
            iter(tuned)
        self._passes = position.number + 1
        return map(as_batch, tuned)
