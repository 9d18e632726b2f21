"""Python objects between all ranks."""

import pickle
import socket
from collections.abc import Sequence
from typing import Any

import cloudpickle

from hvdnb.errors import UsageError
from hvdnb.worker.context import worker


def gather(value: Any) -> list[Any]:
    """Every rank's value, on every rank."""
    parts = worker().supervisor.collectives.gather(cloudpickle.dumps(value))
    return [pickle.loads(part.data) for part in parts]


def broadcast(value: Any, root: int = 0) -> Any:
    if root not in range(worker().size):
        raise UsageError(f"There is no rank {root}. Choose from 0 to {worker().size - 1}.")
    return gather(value if worker().rank == root else None)[root]


def is_alike(mark: object) -> bool:
    return len(set(gather(mark))) == 1


def spans_hosts() -> bool:
    return not is_alike(socket.gethostname())


def swap(values: Sequence[Any]) -> list[Any]:
    """Sends `values[r]` to rank r, and returns what each rank sent to this one."""
    parts = worker().supervisor.collectives.swap([cloudpickle.dumps(value) for value in values])
    return [pickle.loads(part.data) for part in parts]
