"""Rewrites a tf.data pipeline that all ranks hold, so that each rank decodes only its own rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from hvdnb.training.data import stages
from hvdnb.training.data.stages import Role, Seeds, role_of
from hvdnb.worker.context import worker

_PASSES_AT_ONCE = 256


@dataclass(frozen=True)
class Order:
    """Decides the shuffles of one pass. It is the same on all ranks."""

    number: int
    # For those that have no seed of their own.
    seed: int


@dataclass
class Split(ABC):
    """`source` gives the same elements in the same order on all ranks."""

    source: Any
    stages: Sequence[Any]
    # Rank 0's, by the place of the shuffle among the stages.
    seeds: dict[int, Seeds]
    # The rewritten stages up to the last cache. It outlasts a fit, as the user's own cache would.
    cached: list[Any]

    @abstractmethod
    def own_batches(self, order: Order, done: int) -> Any:
        """This rank's pipeline, from where `done` batches of the pass have been used."""

    def _seeds(self, place: int, order: Order) -> Seeds:
        return (order.seed + 1, place) if self.seeds[place] == (0, 0) else self.seeds[place]

    def _roles(self, start: int = 0) -> list[Role | None]:
        return [role_of(stage) for stage in self.stages[start:]]

    def _after_caches(self) -> int:
        roles = self._roles()
        return max((place + 1 for place, r in enumerate(roles) if r == Role.CACHE), default=0)


@dataclass
class ByBatches(Split):
    """Every rank works out the batches that one process would get, and decodes those of its turn.

    From stage `start` on, nothing depends on what the maps give, so they can wait until then.
    """

    start: int
    # The stage that opens the windows. Tracing it for each pass would take longer than a step.
    _opening: Any = field(default=None, init=False)

    def own_batches(self, order: Order, done: int) -> Any:
        if done or not self._after_caches():
            return self._build(order, done)
        if not self.cached:
            self.cached.append(self._build(order, 0))
        return self.cached[0]

    def _build(self, order: Order, done: int) -> Any:
        dataset, waiting, batching = self.source, list[Any](), None
        for place, stage in enumerate(self.stages):
            role = role_of(stage)
            if role == Role.SHUFFLE:
                dataset = self._shuffle(place, dataset, order)
            elif place >= self.start and role in (Role.MAP, Role.CACHE):
                waiting.append(stage)
            elif role == Role.BATCH and place >= self.start and waiting:
                # Unlike a batch, a window takes rows of any shape, and copies none.
                dataset = dataset.window(stage._batch_size, drop_remainder=stage._drop_remainder)
                waiting.append(stage)
                batching = place
            else:
                dataset = stages.applied(stage, dataset)
        dataset = (dataset.skip(done) if done else dataset).shard(worker().size, worker().rank)
        if batching is None:
            return _through(waiting, dataset)
        # Where a short batch may come in the middle, it must not be filled from the next.
        keeps_order = {Role.SHUFFLE, Role.REPEAT}.isdisjoint(self._roles(batching))
        end = 0 if keeps_order else waiting.index(self.stages[batching]) + 1

        @tf.autograph.experimental.do_not_convert
        def opened(*window: Any) -> Any:
            variant = tf.data.experimental.to_variant(tf.data.Dataset.zip(window))
            rows = tf.data.experimental.from_variant(
                variant, waiting[0]._input_dataset.element_spec
            )
            return _through(waiting[:end], rows)

        if self._opening is None:
            self._opening = dataset.flat_map(opened)
        return _through([self._opening, *waiting[end:]], dataset)

    def _shuffle(self, place: int, dataset: Any, order: Order) -> Any:
        """Nothing is kept from pass to pass, where reading ahead could put the ranks apart."""
        stage, (first, second) = self.stages[place], self._seeds(place, order)
        if not stages.reshuffles(stage):
            return stages.shuffled(stage, dataset, (first, second), again=False)
        if Role.REPEAT in self._roles(place):
            return stages.shuffled(stage, dataset, (first, second + order.number), again=True)
        return stages.shuffled(stage, dataset, _seeds_of_pass(first, second, order), again=False)


@dataclass
class ByParts(Split):
    """Each rank runs all the stages on its own part of the source, such as some of the files."""

    # Of the source's elements. None for every `size`th.
    own_places: list[int] | None

    def own_batches(self, order: Order, done: int) -> Any:
        start = self._after_caches()
        if not self.cached:
            self.cached.append(self._run(range(start), self._own_part(), Order(0, order.seed)))
        return self._run(range(start, len(self.stages)), self.cached[0], order).skip(done)

    def _own_part(self) -> Any:
        if self.own_places is None:
            return self.source.shard(worker().size, worker().rank)
        return stages.reordered(self.source, np.array(self.own_places))

    def _run(self, places: range, dataset: Any, order: Order) -> Any:
        for place in places:
            stage = self.stages[place]
            if role_of(stage) == Role.SHUFFLE:
                first, second = self._seeds(place, order)
                number = order.number if stages.reshuffles(stage) else 0
                seeds = first, second + number * worker().size + worker().rank
                dataset = stages.shuffled(stage, dataset, seeds, again=True)
            else:
                dataset = stages.applied(stage, dataset)
        return dataset


def _through(chain: Sequence[Any], dataset: Any) -> Any:
    for stage in chain:
        dataset = stages.applied(stage, dataset)
    return dataset


def _seeds_of_pass(first: int, second: int, order: Order) -> Seeds:
    block, place = divmod(order.number, _PASSES_AT_ONCE)
    drawn = _drawn_seeds(first, second, block)
    return int(drawn[2 * place]), int(drawn[2 * place + 1])


@lru_cache(maxsize=16)
def _drawn_seeds(first: int, second: int, block: int) -> np.ndarray:
    """A shuffle draws two for each pass, from the stream that this dataset gives too."""
    variant = tf.raw_ops.RandomDataset(
        seed=first, seed2=second, output_types=[tf.int64], output_shapes=[()]
    )
    stream = tf.data.experimental.from_variant(variant, tf.TensorSpec((), tf.int64))
    count = 2 * _PASSES_AT_ONCE
    return stream.skip(block * count).take(count).batch(count).get_single_element().numpy()
