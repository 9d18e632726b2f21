"""Prepares the next batch while a step runs, and counts the time that is still spent waiting."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from hvdnb.training.data import arrays
from hvdnb.training.data.arrays import Batch
from hvdnb.worker.context import worker


def own_gpu() -> str | None:
    gpus = tf.config.list_logical_devices("GPU")
    return gpus[0].name if gpus else None


def ahead(batches: Iterator[Batch], device: str | None) -> Iterator[Batch]:
    """Reads one batch ahead on a thread, and copies it to `device`."""

    def read() -> Batch | None:
        batch = next(batches, None)
        return batch if batch is None or device is None else _copied_to(device, batch)

    # A thread that is stuck in a read must not hold up the end of the cell.
    thread = ThreadPoolExecutor(1, "hvdnb-input")
    try:
        coming = thread.submit(read)
        while (batch := coming.result()) is not None:
            coming = thread.submit(read)
            yield batch
    finally:
        thread.shutdown(wait=False, cancel_futures=True)


def _copied_to(device: str, batch: Batch) -> Batch:
    def copy(array: tf.Tensor) -> tf.Tensor:
        # TensorFlow keeps strings and int32 in the host's memory anyway.
        if not isinstance(array, tf.Tensor) or array.dtype in (tf.string, tf.int32):
            return array
        with tf.device(device):
            return tf.identity(array)

    with tf.device("CPU:0"):
        tensors = arrays.to_tensors(batch)
    return arrays.map_arrays(copy, tensors)


def timed(batches: Iterator[Batch]) -> Iterator[Batch]:
    rank = worker()
    while True:
        began = time.monotonic_ns()
        batch = next(batches, None)
        rank.waited_for_input(began, time.monotonic_ns())
        if batch is None:
            return
        yield batch
