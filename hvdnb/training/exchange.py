"""Python objects between ranks. They go through Horovod, so a failure elsewhere frees the wait."""

import pickle
import socket
from collections.abc import Sequence
from typing import Any

import cloudpickle
import horovod.tensorflow as hvd
import numpy as np

from hvdnb.errors import UsageError

_LARGEST = 2**31 - 1  # MPI counts in 32 bits.
EVERYONE = hvd.global_process_set


def _to_bytes(value: Any) -> np.ndarray:
    return np.frombuffer(cloudpickle.dumps(value), np.uint8)


def _from_bytes(data: np.ndarray, sizes: np.ndarray) -> list[Any]:
    return [pickle.loads(part.data) for part in np.split(data, np.cumsum(sizes)[:-1])]


def gather(value: Any, process_set: Any = EVERYONE) -> list[Any]:
    """Every rank's value, on every rank."""
    data = _to_bytes(value)
    sizes = hvd.allgather(np.array([len(data)], np.int64), process_set=process_set).numpy()
    if sizes.sum() > _LARGEST:
        raise UsageError(
            "More than 2 GiB cannot be collected on every rank. Write it to files instead, "
            "as hvdnb.predict does with output=DIR."
        )
    return _from_bytes(hvd.allgather(data, process_set=process_set).numpy(), sizes)


def broadcast(value: Any, root: int = 0) -> Any:
    return gather(value if hvd.rank() == root else None)[root]


def is_alike(mark: object) -> bool:
    return len(set(gather(mark))) == 1


def spans_hosts() -> bool:
    return not is_alike(socket.gethostname())


def swap(values: Sequence[Any]) -> list[Any]:
    """Sends `values[r]` to rank r, and returns what each rank sent to this one."""
    parts = [_to_bytes(value) for value in values]
    data, sizes = hvd.alltoall(np.concatenate(parts), np.array(list(map(len, parts)), np.int32))
    return _from_bytes(data.numpy(), sizes.numpy())
