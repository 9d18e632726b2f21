"""Hands each rank its batches, such that a pass covers every row exactly once.

With data that all ranks hold whole, batch k of a pass goes to rank k % size. One step of all
ranks then sees what one process sees in a batch `size` times as large.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from itertools import count, islice
from typing import Any

import numpy as np
import tensorflow as tf

from hvdnb.training.data import arrays, hashing, pipelines, prefetching
from hvdnb.training.data.arrays import Batch, as_batch
from hvdnb.training.data.hashing import RowHashes
from hvdnb.training.data.read_ahead import ReadAhead, copied, hash_batches
from hvdnb.worker import exchange
from hvdnb.worker.context import worker
from hvdnb.worker.rows import is_scipy

_RELEASE_BYTES = 16 * 1024**2


@dataclass
class Position:
    """How far a pass over the data has come: in all ranks' rows and batches, and in steps."""

    number: int = 0
    rows: int = 0
    batches: int = 0
    steps: int = 0
    # Of a pipeline that the ranks split: into how many parts, and which of its shuffles this is.
    parts: int = 0
    shuffles: int | None = None


class Sharing(Enum):
    """Where a rank's batches come from. The values are for the user."""

    IN_TURN = "the same on all ranks"
    FROM_RANK_0 = "read by rank 0 for all"
    OWN_PARTS = "in the ranks' own parts"


class Feed(ABC):
    """One kind of input. `ownership` decides its `sharing`."""

    sharing = Sharing.IN_TURN
    # Batches in a pass: of all ranks if `whole`, else of this one. None if not known.
    length: int | None = None
    # Of this rank's copy or part, and of all ranks in a pass. None if not known.
    own_rows: int | None = None
    rows: int | None = None
    # The rows of each rank in the last step of a pass, if known.
    last_step: list[int] | None = None
    endless = False
    # Of this rank's rows, if they had to be compared.
    hashes: RowHashes | None = None

    @property
    def whole(self) -> bool:
        return self.sharing != Sharing.OWN_PARTS

    @property
    def origin(self) -> str:
        """For the user."""
        return self.sharing.value

    @property
    def parts(self) -> int:
        """Into how many hvdnb has cut data that is whole, if the batches depend on that."""
        return 0

    @property
    def steps(self) -> int | None:
        size = worker().size if self.whole else 1
        return None if self.length is None else -(-self.length // size)

    def share(self, sharing: Sharing) -> None:
        """A collective."""
        self.sharing = sharing
        everyone = exchange.gather((self.length, self.own_rows, self._batch_sizes()))
        if self.whole:
            self.length, self.rows, sizes = everyone[0]
            if self.length and sizes:
                full = (self.length - 1) % worker().size
                self.last_step = [*[sizes[0]] * full, sizes[1], *[0] * (worker().size - full - 1)]
        elif all(rows is not None for _, rows, _ in everyone):
            self.rows = sum(rows for _, rows, _ in everyone)
            if all(sizes or not length for length, _, sizes in everyone):
                most = max(length or 0 for length, _, _ in everyone)
                self.last_step = [s[1] if s and n == most else 0 for n, _, s in everyone]

    def begin(self, position: Position) -> None:  # noqa: B027
        """Notes in `position` what it takes to go on with this pass from a checkpoint."""

    def batches(self, position: Position, seed: int | None) -> Iterator[Batch]:
        """This rank's batches from `position` on. With a seed they are shuffled, if they can be."""
        if self.sharing == Sharing.FROM_RANK_0:
            return scatter_from_rank_0(
                self._read(position, seed, 0, 1) if worker().rank == 0 else iter(())
            )
        if self.sharing == Sharing.IN_TURN:
            return self._prepared(self._read(position, seed, worker().rank, worker().size))
        return self._prepared(self._read(position, seed, 0, 1))

    def _prepared(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        gpu = prefetching.own_gpu()
        if self._may_read_ahead() and (gpu or self._waits_for_files()):
            batches = prefetching.ahead(batches, gpu)
        return prefetching.timed(batches)

    def _may_read_ahead(self) -> bool:
        """Not where that runs the user's Python code, which may count on its turn."""
        return False

    def _waits_for_files(self) -> bool:
        """On CPUs, a thread pays only then. TensorFlow's pipelines have their own."""
        return False

    def first_batches(self, number: int) -> list[Batch]:
        """A collective, for a feed that is used for nothing else."""
        return list(islice(self.batches(Position(), None), number))

    def count_steps(self) -> int:
        """A collective. Reads the data once if it has to."""
        if self.length is None:
            self.length = sum(1 for _ in self.look())
            self.share(self.sharing)
        return max(exchange.gather(self.steps))

    def look(self) -> Iterator[Batch]:
        """All of this rank's copy or part, in a pass that does not count as one."""
        return self._read(Position(), None, 0, 1)

    def skip_passes(self, number: int) -> None:  # noqa: B027
        """For a resumed fit, if the data changes itself from pass to pass."""

    def own_digest(self) -> int | None:
        """Equal for the same rows in any order. None if that cannot be told."""
        return None

    @abstractmethod
    def _read(self, position: Position, seed: int | None, turn: int, of: int) -> Iterator[Batch]:
        """Batch number `turn` of each round `of` batches."""

    def _batch_sizes(self) -> tuple[int, int] | None:
        """Of the first and the last batch."""
        if self.hashes and self.hashes.is_complete and self.hashes.batch_sizes:
            return self.hashes.batch_sizes[0], self.hashes.batch_sizes[-1]
        return None

    def _learn_length(self, hashes: RowHashes) -> RowHashes:
        self.hashes = hashes
        if hashes.is_complete:
            self.length, self.own_rows = len(hashes.batch_sizes), sum(hashes.batch_sizes)
        return hashes

    def _done(self, position: Position) -> int:
        return position.batches if self.whole else position.steps

    def _random(self, position: Position, seed: int) -> np.random.Generator:
        return np.random.default_rng([seed, position.number, 0 if self.whole else worker().rank])


def scatter_from_rank_0(elements: Iterator[Batch]) -> Iterator[Batch]:
    """Rank 0 reads for all. That is right for any order, and no slower than each rank reading
    everything to keep a part."""
    size, elements = worker().size, prefetching.timed(elements)
    while True:
        hand = list(islice(elements, size)) if worker().rank == 0 else []
        is_last = len(hand) < size
        batch, is_last = exchange.swap([(b, is_last) for b in [*hand, *[None] * size][:size]])[0]
        if batch is not None:
            yield batch
        if is_last:
            return


def first_and_last(rows: int, size: int) -> tuple[int, int] | None:
    return (min(size, rows), (rows - 1) % size + 1) if rows else None


class ArrayFeed(Feed):
    """Arrays. `selection` names the rows to use, in order."""

    def __init__(
        self, data: Batch, batch_size: int, selection: range | np.ndarray | None = None
    ) -> None:
        self.data, self.batch_size = data, batch_size
        self.selection = range(arrays.count_rows(data)) if selection is None else selection
        self.own_rows = len(self.selection)
        self.length = -(-self.own_rows // batch_size)
        # Of SciPy matrices among the inputs. Labels and weights are always made dense.
        self.keeps_sparse = False
        self._has_scipy = any(map(is_scipy, arrays.leaves_of(data)))

    def own_digest(self) -> int:
        return hashing.content_digest(self.data)

    def _may_read_ahead(self) -> bool:
        return True

    def _waits_for_files(self) -> bool:
        return any(map(arrays.is_in_file, arrays.leaves_of(self.data)))

    def _batch_sizes(self) -> tuple[int, int] | None:
        return first_and_last(len(self.selection), self.batch_size)

    def _read(self, position: Position, seed: int | None, turn: int, of: int) -> Iterator[Batch]:
        size, order = self.batch_size, self.selection
        if seed is not None:
            shuffled = self._random(position, seed).permutation(len(order))
            order = shuffled + order.start if isinstance(order, range) else order[shuffled]
        # Counted in rows, a position also holds for another batch size or number of workers.
        done = position.rows if self.whole else position.steps * size
        release_every = 0
        for index, start in enumerate(range(done + turn * size, len(order), of * size)):
            rows = order[start : start + size]
            batch = arrays.take_rows(self.data, arrays.as_index(rows))
            if self._has_scipy:
                inputs = batch[0] if self.keeps_sparse else arrays.densified(batch[0])
                batch = inputs, *arrays.densified(batch[1:])
            yield batch
            if not release_every:
                read = sum(getattr(array, "nbytes", 0) for array in tf.nest.flatten(batch))
                release_every = 1 + _RELEASE_BYTES // max(read, 1)
            if isinstance(order, range) and index % release_every == 0:
                arrays.release_pages(self.data)


@dataclass
class GeneratorState:
    """What outlasts one call, since the next may go on with the same generator."""

    ahead: ReadAhead
    sharing: Sharing | None = None


class GeneratorFeed(Feed):
    """A Python iterator, which can be read only once."""

    def __init__(self, generator: Iterator[Any], state: GeneratorState) -> None:
        self._batches = (copied(as_batch(element)) for element in generator)
        self.state = state

    def read_ahead(self, limit: int | None) -> RowHashes:
        return self._learn_length(self.state.ahead.fill(self._batches, limit))

    def share(self, sharing: Sharing) -> None:
        super().share(sharing)
        self.state.sharing = sharing
        if sharing == Sharing.FROM_RANK_0 and worker().rank:
            self.state.ahead.kept.clear()

    def first_batches(self, number: int) -> list[Batch]:
        """They are kept for the next call."""
        kept = self.state.ahead.kept
        wanted = number * (worker().size if self.whole else 1)
        if not self.whole or worker().rank == 0:
            kept.extend(islice(self._batches, max(0, wanted - len(kept))))
        first = iter(list(kept)[:wanted])
        return list(scatter_from_rank_0(first) if self.whole else first)

    def _read(self, position: Position, seed: int | None, turn: int, of: int) -> Iterator[Batch]:
        batches = self.state.ahead.replay(self._batches)
        return islice(batches, self._done(position) + turn, None, of)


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


class RecordFeed(Feed):
    """TFRecord files. For shuffled training each rank reads its own files, drawn anew each pass.
    Otherwise all read the same records, and each decodes only its batches."""

    _SHUFFLE_BUFFER = 4096

    def __init__(self, files: list[str], parse: Any, batch_size: int, shuffled: bool) -> None:
        self.files, self.batch_size = files, batch_size
        self._parse = parse
        self._may_split_files = shuffled and len(files) >= worker().size

    @property
    def _splits_files(self) -> bool:
        return self._may_split_files and self.sharing == Sharing.IN_TURN

    @property
    def whole(self) -> bool:
        return super().whole and not self._splits_files

    def _may_read_ahead(self) -> bool:
        return True

    def count_steps(self) -> int:
        """When the ranks split the files, an epoch may take a few steps more or fewer."""
        if not self._splits_files:
            return super().count_steps()
        own = tf.data.TFRecordDataset(self.files[worker().rank :: worker().size])
        return max(exchange.gather(sum(1 for _ in own.batch(self.batch_size))))

    def look(self) -> Iterator[Batch]:
        """Decodes nothing."""
        return map(as_batch, tf.data.TFRecordDataset(self.files).batch(self.batch_size))

    def read_ahead(self, limit: int | None) -> RowHashes:
        return self._learn_length(hash_batches(self.look(), limit))

    def own_digest(self) -> int:
        return hashing.digest(sorted(tf.io.gfile.stat(file).length for file in self.files))

    def _read(self, position: Position, seed: int | None, turn: int, of: int) -> Iterator[Batch]:
        files = self.files
        if seed is not None:
            random = np.random.default_rng([seed, position.number])
            files = [files[index] for index in random.permutation(len(files))]
        if self._splits_files:
            files, turn, of = files[turn::of], 0, 1
        records = tf.data.TFRecordDataset(files)
        if seed is not None:
            records = records.shuffle(self._SHUFFLE_BUFFER, seed=int(random.integers(1, 2**31)))
        done = position.rows if self.whole else position.steps * self.batch_size
        own = records.skip(done).batch(self.batch_size).shard(of, turn).unbatch()
        threads = tf.config.threading.get_intra_op_parallelism_threads() or 1
        parsed = own.map(self._parse, num_parallel_calls=threads).batch(self.batch_size)
        return map(as_batch, pipelines.tuned(parsed.prefetch(2)))
