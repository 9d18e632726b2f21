"""Batches from TFRecord files."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from hvdnb.training.data import hashing, pipelines
from hvdnb.training.data.arrays import Batch, as_batch
from hvdnb.training.data.feeds import Feed, Position, Sharing
from hvdnb.training.data.hashing import RowHashes
from hvdnb.training.data.read_ahead import hash_batches
from hvdnb.worker import exchange
from hvdnb.worker.context import worker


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
