"""Compares the rows that the ranks hold. Each function here is a collective."""

from dataclasses import dataclass

import numpy as np

from hvdnb.training.data.hashing import RowHashes, array_digest, digest, unordered_digest
from hvdnb.worker import exchange
from hvdnb.worker.context import worker


@dataclass(frozen=True)
class Comparison:
    """How the ranks' rows relate. It is the same on every rank."""

    # Of the rows, by rank.
    counts: list[int]
    # Whether every rank has read all its rows.
    is_complete: bool
    # The same rows, in the same order and batches.
    is_identical: bool
    # The same rows as often, in any order. Of an unfinished reading: however often.
    has_same_rows: bool
    # Whether one of the arrays, such as the labels, has the same values on all ranks.
    has_same_column: bool
    # Whether that array tells the rows apart, as the inputs do.
    has_same_inputs: bool
    # The size of all batches, if they have one.
    batch_size: int | None
    # Over all ranks: rows that another rank holds too, and rows that their own rank holds twice.
    shared: int = 0
    repeated: int = 0
    # The most rows of one rank that rank 0 lacks.
    most_unknown_to_first: int = 0


def compare(own: RowHashes) -> Comparison:
    values, repeats = np.unique(own.rows, return_counts=True)
    everyone = exchange.gather(
        (
            len(own.rows),
            own.is_complete,
            digest(array_digest(own.rows), own.batch_sizes),
            unordered_digest(own.rows),
            unordered_digest(values),
            own.column_digests(),
            set(own.batch_sizes),
        )
    )
    counts, complete, ordered, with_repeats, distinct, columns, sizes = zip(*everyone, strict=True)
    has_same_rows = len(set(with_repeats if all(complete) else distinct)) == 1
    batch_sizes = set.union(*sizes)
    has_same_column, has_same_inputs = bool(set.intersection(*columns)), False
    if has_same_column and not has_same_rows:
        has_same_inputs = bool(set.intersection(*exchange.gather(own.telling_digests())))
    return Comparison(
        list(counts),
        all(complete),
        len(set(ordered)) == 1,
        has_same_rows,
        has_same_column,
        has_same_inputs,
        batch_sizes.pop() if len(batch_sizes) == 1 else None,
        *(() if has_same_rows else _count_shared(values, repeats)),
    )


def order_of_rank_0(own: np.ndarray) -> np.ndarray:
    """Where this rank has each of rank 0's rows."""
    order = np.empty(len(own), np.int64)
    order[exchange.broadcast(np.argsort(own, kind="stable"))] = np.argsort(own, kind="stable")
    return order


def _by_hash(values: np.ndarray, *more: np.ndarray) -> list[list[np.ndarray]]:
    """Sends each rank the hashes of one range, so that none has to hold them all."""
    size = worker().size
    homes = values % np.uint64(size)
    return exchange.swap([[a[homes == home] for a in (values, *more)] for home in range(size)])


def _count_shared(values: np.ndarray, repeats: np.ndarray) -> tuple[int, int, int]:
    parts = _by_hash(values, repeats)
    hashes, counts = map(np.concatenate, zip(*parts, strict=True))
    _, place, holders = np.unique(hashes, return_inverse=True, return_counts=True)
    unknown = [count[~np.isin(part, parts[0][0])].sum() for part, count in parts]
    own = [counts[holders[place] > 1].sum(), counts[counts > 1].sum(), *unknown]
    shared, repeated, *by_rank = np.sum(exchange.gather(own), axis=0).tolist()
    return shared, repeated, max(by_rank)


def count_leaked(training: np.ndarray, validation: np.ndarray) -> tuple[int, int, int]:
    """Validation rows: all, those that their own rank trains on, and those that any does."""
    trained = np.concatenate([part for (part,) in _by_hash(training)])
    held_out = np.concatenate([part for (part,) in _by_hash(validation)])
    own = [len(validation), np.isin(validation, training).sum(), np.isin(held_out, trained).sum()]
    rows, by_own_rank, by_any_rank = np.sum(exchange.gather(own), axis=0).tolist()
    return rows, by_own_rank, by_any_rank
