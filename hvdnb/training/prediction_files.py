"""Streams predictions to .npy files, in input order and in bounded memory.

Each rank spools its outputs to a nameless file as it goes. At the end they pass to rank 0, which
alone writes the result, so that the ranks need no shared folder.
"""

import os
import pickle
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice, zip_longest
from pathlib import Path
from typing import IO, Any

import numpy as np
import tensorflow as tf

from hvdnb.errors import UsageError
from hvdnb.worker import exchange
from hvdnb.worker.context import worker

_ROUND_BYTES = 4 * 1024**2


class _GrowingArray:
    """NumPy pads its header so that the row count can be rewritten in place."""

    def __init__(self, file: IO[bytes], first: np.ndarray) -> None:
        self._file = file
        self._dtype, self._row_shape, self._rows = first.dtype, first.shape[1:], 0
        self.write_header()

    def append(self, rows: np.ndarray) -> None:
        if rows.shape[1:] != self._row_shape:
            raise UsageError("output= needs outputs of one shape. Pad the inputs to one length.")
        self._file.write(np.ascontiguousarray(rows).tobytes())
        self._rows += len(rows)

    def write_header(self) -> None:
        self._file.seek(0)
        header = {
            "descr": np.lib.format.dtype_to_descr(self._dtype),
            "fortran_order": False,
            "shape": (self._rows, *self._row_shape),
        }
        np.lib.format.write_array_header_1_0(self._file, header)
        self._file.flush()


def write_predictions(outputs: Iterator[Any], folder: Any, whole: bool) -> Any:
    """Returns the files' paths, in the structure of the model's outputs."""
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as spool:
        count = 0
        for batch in outputs:
            pickle.dump(tf.nest.map_structure(_storable, batch), spool)
            count += 1
        per_round = 1 + _ROUND_BYTES * count // max(spool.tell(), 1)
        spool.seek(0)
        counts, sizes = zip(*exchange.gather((count, per_round if count else 2**62)), strict=True)
        spooled = (pickle.load(spool) for _ in range(count))
        ordered = _at_rank_0(spooled, counts, min(sizes), whole)
        paths = _write(ordered, folder) if worker().rank == 0 else list(ordered)
    return exchange.broadcast(paths)


def _storable(output: Any) -> np.ndarray:
    if not isinstance(output, np.ndarray) or output.dtype == object:
        raise UsageError("output= stores dense numbers. Predict ragged or text outputs in memory.")
    return output.astype(np.float32) if output.dtype.name == "bfloat16" else output


def _at_rank_0(
    own: Iterator[Any], counts: tuple[int, ...], per_round: int, whole: bool
) -> Iterator[Any]:
    """Whole data was dealt out in turn; own parts follow each other by rank."""
    rank, size = worker().rank, worker().size
    for senders in [range(size)] if whole else [[sender] for sender in range(size)]:
        for _ in range(0, max(counts[sender] for sender in senders), per_round):
            batches = list(islice(own, per_round)) if rank in senders else []
            received = exchange.swap([batches, *[[]] * (size - 1)])
            yield from (b for step in zip_longest(*received) for b in step if b is not None)


def _write(batches: Iterator[Any], folder: Path) -> Any:
    first = next(batches)
    leaves = tf.nest.flatten(first)
    labels = (
        sorted(first)
        if isinstance(first, dict) and len(first) == len(leaves)
        else range(len(leaves))
    )
    names = [re.sub(r"[^\w.-]", "_", f"predictions-{label}") for label in labels]
    if len(set(names)) < len(names):
        names = [f"predictions-{index}" for index in range(len(names))]
    paths = [folder / f"{name}.npy" for name in (names if len(names) > 1 else ["predictions"])]
    drafts = [path.with_name(f".{path.name}.partial") for path in paths]
    with ExitStack() as stack:
        files = []
        for draft, leaf in zip(drafts, leaves, strict=True):
            stack.callback(draft.unlink, missing_ok=True)
            files.append(_GrowingArray(stack.enter_context(draft.open("wb")), leaf))
        batch = first
        while batch is not None:
            for file, leaf in zip(files, tf.nest.flatten(batch), strict=True):
                file.append(leaf)
            batch = next(batches, None)
        for file, draft, path in zip(files, drafts, paths, strict=True):
            file.write_header()
            os.replace(draft, path)
    return tf.nest.pack_sequence_as(first, list(map(str, paths)))
