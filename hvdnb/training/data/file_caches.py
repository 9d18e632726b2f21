"""`Dataset.cache(FILE)` on several ranks, which cannot write one file or read each other's rows."""

import functools
import os
from typing import Any

import tensorflow as tf

from hvdnb.internals.tensorflow import TENSORFLOW
from hvdnb.worker.context import worker


def install() -> None:
    """Rank 0 keeps the name. The others get a file of their own beside it, if they ever read."""
    original = tf.data.Dataset.cache

    @functools.wraps(original)
    def cache(self: Any, filename: Any = "", name: str | None = None) -> Any:
        rank, size = worker().rank, worker().size
        if rank and isinstance(filename, str | bytes | os.PathLike) and filename:
            filename = f"{os.fsdecode(filename)}.rank-{rank}-of-{size}"
        return original(self, filename, name)

    TENSORFLOW.patch(tf.data.Dataset, "cache", cache)
