"""Finds rows that the ranks share but have each changed a little, so that their hashes differ."""

import numpy as np

from hvdnb.training.data import arrays
from hvdnb.training.data.arrays import Batch
from hvdnb.worker import exchange
from hvdnb.worker.context import worker

_PROBES, _FEWEST_ROWS, _MOST_COLUMNS, _MOST_ROWS = 32, 16, 32, 500_000
# How often a row of a separate part would pass for a copy, if the rows lie evenly.
_CHANCE = 0.04


def hold_near_copies(data: Batch) -> bool:
    """A collective. Whether most of rank 0's rows are far closer to a row of another rank than
    to any other of its own."""
    rows = _features(arrays.leaves_of(data)[0])
    widths = set(exchange.gather(None if rows is None else rows.shape[1]))
    if rows is None or len(widths) > 1:
        return False
    chosen = np.random.default_rng(0).choice(len(rows), min(_PROBES, len(rows)), replace=False)
    centre = exchange.broadcast(rows[chosen].mean(axis=0))
    rows -= centre  # Large values would drown the distances in rounding.
    probes = exchange.broadcast(rows[chosen])
    lengths, distances = np.einsum("ij,ij->i", rows, rows), []
    for number, probe in enumerate(probes):
        scores = lengths - 2 * (rows @ probe)
        if worker().rank == 0:
            scores[chosen[number]] = np.inf
        distances.append(np.linalg.norm(rows[scores.argmin()] - probe))
    own, *others = np.array(exchange.gather(distances))
    limit = own * _CHANCE ** (1 / min(rows.shape[1], 3))
    return bool(np.median([np.mean(other < limit) for other in others]) > 0.5)


def _features(array: object) -> np.ndarray | None:
    """Some columns of an array in memory."""
    if type(array) is not np.ndarray or array.dtype.kind != "f" or not array.size:
        return None
    if not _FEWEST_ROWS <= len(array) <= _MOST_ROWS:
        return None
    array = array[:, None] if array.ndim == 1 else array
    width = array[0].size
    columns = np.random.default_rng(0).choice(width, min(width, _MOST_COLUMNS), replace=False)
    index: tuple = (slice(None), *np.unravel_index(np.sort(columns), array.shape[1:]))
    return np.nan_to_num(array[index].astype(np.float32), posinf=0, neginf=0)
