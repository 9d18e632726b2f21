"""Hands each rank its batches, such that a pass covers every row exactly once.

With data that all ranks hold whole, batch k of a pass goes to rank k % size. One step of all
ranks then sees what one process sees in a batch `size` times as large.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import tensorflow as tf

from hvdnb.engine.context import worker
from hvdnb.training import exchange
from hvdnb.training.data import arrays, pipelines

# (x,), (x, y) or (x, y, sample_weight)
Batch = tuple[Any, ...]
_RELEASE_BYTES = 16 * 1024**2


@dataclass
class Position:
    """How far a pass over the data has come: in all ranks' rows and batches, and in steps."""

    number: int = 0
    rows: int = 0
    batches: int = 0
    steps: int = 0


def as_batch(element: Any) -> Batch:
    return tuple(element) if isinstance(element, tuple | list) else (element,)


class Feed(ABC):
    # Batches in a pass: of all ranks if `whole`, else of this one. None if not known.
    length: int | None = None
    endless = False

    def __init__(self, whole: bool) -> None:
        self.whole = whole
        self._rank, self._size = (worker().rank, worker().size) if whole else (0, 1)

    @property
    def steps(self) -> int | None:
        return None if self.length is None else -(-self.length // self._size)

    @abstractmethod
    def batches(self, position: Position, seed: int | None) -> Iterator[Batch]:
        """This rank's batches from `position` on. With a seed they are shuffled, if they can be."""

    def _first(self, position: Position) -> int:
        return (position.batches if self.whole else position.steps) + self._rank

    def _random(self, position: Position, seed: int) -> np.random.Generator:
        return np.random.default_rng([seed, position.number, 0 if self.whole else worker().rank])


class ArrayFeed(Feed):
    def __init__(self, data: Batch, batch_size: int, whole: bool) -> None:
        super().__init__(whole)
        self._data = data
        self._batch_size = batch_size
        self._rows = arrays.count_rows(data)
        self.length = -(-self._rows // batch_size)

    def batches(self, position: Position, seed: int | None) -> Iterator[Batch]:
        size = self._batch_size
        order = None if seed is None else self._random(position, seed).permutation(self._rows)
        # Counted in rows, a position also holds for another batch size or number of workers.
        done = position.rows if self.whole else position.steps * size
        release_every = 0
        for index, start in enumerate(
            range(done + self._rank * size, self._rows, self._size * size)
        ):
            rows = slice(start, start + size)
            batch = arrays.take_rows(self._data, rows if order is None else order[rows])
            yield batch
            if not release_every:
                read = sum(getattr(array, "nbytes", 0) for array in tf.nest.flatten(batch))
                release_every = 1 + _RELEASE_BYTES // max(read, 1)
            if order is None and index % release_every == 0:
                arrays.release_pages(self._data)


class DatasetFeed(Feed):
    """Every rank runs the pipeline itself: its own, or one that has the same order everywhere."""

    def __init__(self, dataset: Any, whole: bool) -> None:
        super().__init__(whole)
        self._dataset = pipelines.tuned(dataset)
        self._passes = 0
        cardinality = int(dataset.cardinality())
        self.length = cardinality if cardinality >= 0 else None
        self.endless = cardinality == tf.data.INFINITE_CARDINALITY

    def batches(self, position: Position, seed: int | None) -> Iterator[Batch]:
        return islice(self._elements(position), self._first(position), None, self._size)

    def _elements(self, position: Position) -> Iterator[Batch]:
        # Each iterator reshuffles, so a resumed fit has to open as many as the first run did.
        for _ in range(position.number - self._passes):
            iter(self._dataset)
        self._passes = position.number + 1
        return map(as_batch, self._dataset)


def deal(elements: Iterator[Batch]) -> Iterator[Batch]:
    """Rank 0 reads for all. That is right for any order, and no slower than each rank reading
    everything to keep a part."""
    size = worker().size
    while True:
        hand = list(islice(elements, size)) if worker().rank == 0 else []
        is_last = len(hand) < size
        batch, is_last = exchange.swap([(b, is_last) for b in [*hand, *[None] * size][:size]])[0]
        if batch is not None:
            yield batch
        if is_last:
            return


class DealtDatasetFeed(DatasetFeed):
    def batches(self, position: Position, seed: int | None) -> Iterator[Batch]:
        elements = self._elements(position) if self._rank == 0 else iter(())
        return deal(islice(elements, position.batches, None))


class GeneratorFeed(Feed):
    def __init__(self, generator: Iterator[Any]) -> None:
        super().__init__(whole=True)
        self._generator = generator

    def batches(self, position: Position, seed: int | None) -> Iterator[Batch]:
        return deal(islice(map(as_batch, self._generator), position.batches, None))


class PyDatasetFeed(Feed):
    def __init__(self, dataset: Any, whole: bool) -> None:
        super().__init__(whole)
        self._dataset = dataset
        self.length = dataset.num_batches if hasattr(dataset, "num_batches") else len(dataset)
        self.endless = self.length is None

    def batches(self, position: Position, seed: int | None) -> Iterator[Batch]:
        dataset = self._dataset
        getattr(dataset, "on_epoch_begin", lambda: None)()
        first = self._first(position)
        if self.whole and not self._is_alike_everywhere():
            indices = self._indices(position, seed) if self._rank == 0 else iter(())
            yield from deal(self._load(islice(indices, position.batches, None)))
        else:
            yield from self._load(islice(self._indices(position, seed), first, None, self._size))
        dataset.on_epoch_end()

    def _indices(self, position: Position, seed: int | None) -> Iterator[int]:
        if self.length is None:
            return count()
        if seed is None:
            return iter(range(self.length))
        return iter(self._random(position, seed).permutation(self.length).tolist())

    def _is_alike_everywhere(self) -> bool:
        """Many PyDatasets shuffle themselves, each rank in its own way."""
        probes = (
            sorted({0, (self.length or 1) // 2, (self.length or 1) - 1}) if self.length != 0 else []
        )
        marks = [arrays.fingerprint(arrays.as_arrays(as_batch(self._dataset[i]))) for i in probes]
        return all(other == marks for other in exchange.gather(marks))

    def _load(self, indices: Iterator[int]) -> Iterator[Batch]:
        def load(index: int) -> Batch:
            return arrays.as_arrays(as_batch(self._dataset[index]))

        threads = getattr(self._dataset, "_workers", 1)
        return map(load, indices) if threads <= 1 else _prefetched(load, indices, threads)


def _prefetched(
    load: Callable[[int], Batch], indices: Iterator[int], threads: int
) -> Iterator[Batch]:
    with ThreadPoolExecutor(threads) as pool:
        ahead = deque(pool.submit(load, index) for index in islice(indices, 2 * threads))
        while ahead:
            ahead.extend(pool.submit(load, index) for index in islice(indices, 1))
            yield ahead.popleft().result()


class RecordFeed(Feed):
    """TFRecord files. For shuffled training each rank reads its own files, drawn anew each pass.
    Otherwise all read the same records, and each decodes only its batches."""

    _SHUFFLE_BUFFER = 4096

    def __init__(
        self, files: list[str], parse: Any, batch_size: int, own_files: bool, whole: bool
    ) -> None:
        self._split_files = whole and own_files and len(files) >= worker().size
        super().__init__(whole and not self._split_files)
        self._files = files
        self._parse = parse
        self._batch_size = batch_size

    def batches(self, position: Position, seed: int | None) -> Iterator[Batch]:
        files = self._files
        if seed is not None:
            random = np.random.default_rng([seed, position.number])
            files = [files[index] for index in random.permutation(len(files))]
        if self._split_files:
            files = files[worker().rank :: worker().size]
        records = tf.data.TFRecordDataset(files)
        if seed is not None:
            records = records.shuffle(self._SHUFFLE_BUFFER, seed=int(random.integers(1, 2**31)))
        done = position.rows if self.whole else position.steps * self._batch_size
        own = records.skip(done).batch(self._batch_size).shard(self._size, self._rank).unbatch()
        threads = tf.config.threading.get_intra_op_parallelism_threads() or 1
        parsed = own.map(self._parse, num_parallel_calls=threads).batch(self._batch_size)
        return map(as_batch, pipelines.tuned(parsed.prefetch(2)))
