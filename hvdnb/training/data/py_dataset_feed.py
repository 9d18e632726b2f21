"""Batches from a Keras `PyDataset` or `Sequence`."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from typing import Any

from hvdnb.training.data import hashing
from hvdnb.training.data.arrays import Batch, as_batch
from hvdnb.training.data.feeds import Feed, Position, Sharing, scatter_from_rank_0
from hvdnb.training.data.hashing import RowHashes
from hvdnb.training.data.read_ahead import ReadAhead, copied, hash_batches
from hvdnb.worker import exchange
from hvdnb.worker.context import worker


class PyDatasetFeed(Feed):
    """A keras.utils.PyDataset, whose batches can be loaded in any order."""

    _PROBED_ROWS = 32

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.length = dataset.num_batches if hasattr(dataset, "num_batches") else len(dataset)
        self.endless = self.length is None
        self._has_begun = self._is_compared = False
        self._kept: dict[int, Batch] = {}

    def read_ahead(self, limit: int | None) -> RowHashes:
        self._begin()
        ahead, batches = ReadAhead(), self._load(self._indices(Position(), None))
        hashes = ahead.fill(batches, limit)
        if ahead.is_full and limit is None:
            hashes.extend(hash_batches(batches))
        self._kept, self._is_compared = dict(enumerate(ahead.kept)), True
        return self._learn_length(hashes)

    def look(self) -> Iterator[Batch]:
        return map(self._load_one, self._indices(Position(), None))

    def batches(self, position: Position, seed: int | None) -> Iterator[Batch]:
        self._begin()
        if self.sharing == Sharing.IN_TURN and not self._is_still_alike():
            yield from scatter_from_rank_0(
                self._read(position, seed, 0, 1) if worker().rank == 0 else iter(())
            )
        else:
            yield from super().batches(position, seed)
        self._end()

    def first_batches(self, number: int) -> list[Batch]:
        """No epoch ends."""
        return list(islice(super().batches(Position(), None), number))

    def skip_passes(self, number: int) -> None:
        for _ in range(number):
            self._begin()
            self._end()

    def _end(self) -> None:
        self._has_begun, self._is_compared, self._kept = False, False, {}
        self.dataset.on_epoch_end()

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            getattr(self.dataset, "on_epoch_begin", lambda: None)()

    def _read(self, position: Position, seed: int | None, turn: int, of: int) -> Iterator[Batch]:
        indices = self._indices(position, seed)
        return self._load(islice(indices, self._done(position) + turn, None, of))

    def _indices(self, position: Position, seed: int | None) -> Iterator[int]:
        if self.length is None:
            return count()
        if seed is None:
            return iter(range(self.length))
        return iter(self._random(position, seed).permutation(self.length).tolist())

    def _is_still_alike(self) -> bool:
        """Many PyDatasets shuffle themselves between epochs, each rank in its own way."""
        if self._is_compared or worker().size == 1:
            return True
        hashes, length = RowHashes(), 1 if self.length is None else self.length
        spread = [0, length - 1, length // 2] if length else []
        for index in dict.fromkeys([*spread, *range(min(length, self._PROBED_ROWS))]):
            self._kept[index] = self._load_one(index)
            hashes.add(self._kept[index])
            if index not in spread[:2] and sum(hashes.batch_sizes) >= self._PROBED_ROWS:
                break
        return len(set(exchange.gather(hashing.array_digest(hashes.rows)))) == 1

    def _load_one(self, index: int) -> Batch:
        return copied(as_batch(self.dataset[index]))

    def _load(self, indices: Iterator[int]) -> Iterator[Batch]:
        def load(index: int) -> Batch:
            return self._kept.pop(index, None) or self._load_one(index)

        threads = getattr(self.dataset, "_workers", 1)
        return map(load, indices) if threads <= 1 else _prefetched(load, indices, threads)


def _prefetched(
    load: Callable[[int], Batch], indices: Iterator[int], threads: int
) -> Iterator[Batch]:
    with ThreadPoolExecutor(threads) as pool:
        ahead = deque(pool.submit(load, index) for index in islice(indices, 2 * threads))
        while ahead:
            ahead.extend(pool.submit(load, index) for index in islice(indices, 1))
            yield ahead.popleft().result()
