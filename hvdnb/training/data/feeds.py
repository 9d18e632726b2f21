"""Hands each rank its batches, such that a pass covers every row exactly once.

With data that all ranks hold whole, batch k of a pass goes to rank k % size. One step of all
ranks then sees what one process sees in a batch `size` times as large.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import islice

import numpy as np

from hvdnb.training.data import prefetching
from hvdnb.training.data.arrays import Batch
from hvdnb.training.data.hashing import RowHashes
from hvdnb.worker import exchange
from hvdnb.worker.context import worker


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

    def rows_at(self, position: Position, seed: int | None) -> np.ndarray | None:
        """The numbers of the rows in this rank's next batch, if they have numbers."""
        return None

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
