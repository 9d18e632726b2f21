"""Reads a stream of batches to hash its rows, and keeps them for the pass that follows."""

import time
from collections import deque
from collections.abc import Iterator
from itertools import islice

import numpy as np

from hvdnb.training.data import arrays
from hvdnb.training.data.arrays import Batch
from hvdnb.training.data.hashing import RowHashes
from hvdnb.worker.context import note

KEPT_BYTES = 256 * 1024**2
# What a batch costs beside its values.
_BATCH_BYTES = 2048
_QUIET_SECONDS = 10.0


def copied(batch: Batch) -> Batch:
    """Python code may hand out one array again and again, filled anew."""
    return arrays.map_arrays(
        lambda array: array.copy() if isinstance(array, np.ndarray) else array,
        arrays.as_arrays(batch),
    )


def hash_batches(batches: Iterator[Batch], limit: int | None = None) -> RowHashes:
    """Keeps nothing but the hashes."""
    hashes, began = RowHashes(), time.monotonic()
    for batch in islice(batches, limit):
        hashes.add(batch)
        if time.monotonic() > began + _QUIET_SECONDS:
            note(
                "reading the data to see whether the ranks hold the same rows. "
                'data="same" or data="sharded" skips this.'
            )
    hashes.is_complete = limit is None or len(hashes.batch_sizes) < limit
    return hashes


def up_to(rows: int, batches: Iterator[Batch]) -> Iterator[Batch]:
    for batch in batches:
        yield batch
        rows -= arrays.batch_rows(batch)
        if rows <= 0:
            return


class ReadAhead:
    """The batches that were read from a stream, and that nobody has used yet."""

    def __init__(self) -> None:
        self.kept: deque[Batch] = deque()
        self.is_full = False

    def fill(self, batches: Iterator[Batch], limit: int | None) -> RowHashes:
        """Reads `limit` batches, or all, but no more than fit into memory."""
        hashes = hash_batches(self._keeping(batches), limit)
        hashes.is_complete &= not self.is_full
        return hashes

    def replay(self, rest: Iterator[Batch]) -> Iterator[Batch]:
        while self.kept:
            yield self.kept.popleft()
        # Not `yield from`, which would close the user's generator when this one is dropped.
        for batch in rest:  # noqa: UP028
            yield batch

    def _keeping(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        size = 0
        for batch in batches:
            self.kept.append(batch)
            yield batch
            size += _BATCH_BYTES + arrays.size_in_bytes(batch)
            if size > KEPT_BYTES:
                self.is_full = True
                return
