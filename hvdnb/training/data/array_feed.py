"""Batches from arrays, which may be memory maps."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from hvdnb.training.data import arrays, hashing
from hvdnb.training.data.arrays import Batch
from hvdnb.training.data.feeds import Feed, Position, first_and_last
from hvdnb.worker.context import worker
from hvdnb.worker.rows import is_scipy

_RELEASE_BYTES = 16 * 1024**2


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

    def rows_at(self, position: Position, seed: int | None) -> np.ndarray:
        start = self.batch_size * (worker().rank if self.whole else 0)
        return np.asarray(self._rest(position, seed)[start : start + self.batch_size])

    def _rest(self, position: Position, seed: int | None) -> range | np.ndarray:
        """The rows that are left of the pass, in their order."""
        order = self.selection
        if seed is not None:
            shuffled = self._random(position, seed).permutation(len(order))
            order = shuffled + order.start if isinstance(order, range) else order[shuffled]
        # Counted in rows, a position also holds for another batch size or number of workers.
        return order[position.rows if self.whole else position.steps * self.batch_size :]

    def _read(self, position: Position, seed: int | None, turn: int, of: int) -> Iterator[Batch]:
        size, order = self.batch_size, self._rest(position, seed)
        release_every = 0
        for index, start in enumerate(range(turn * size, len(order), of * size)):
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
