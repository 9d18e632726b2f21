"""Batches from a Python generator, which cannot start again."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from hvdnb.training.data.arrays import Batch, as_batch
from hvdnb.training.data.feeds import Feed, Position, Sharing, scatter_from_rank_0
from hvdnb.training.data.hashing import RowHashes
from hvdnb.training.data.read_ahead import ReadAhead, copied
from hvdnb.worker.context import worker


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
