"""Work that only one rank should do, such as a download."""

import pickle
import socket
from collections.abc import Callable
from typing import TypeVar

import cloudpickle

from hvdnb.errors import HvdnbError, UsageError
from hvdnb.worker import exchange
from hvdnb.worker.context import worker

Result = TypeVar("Result")


def once(fn: Callable[[], Result], per: str = "node") -> Result:
    """Calls `fn` on the first rank of each node, or with `per="cluster"` on rank 0.

    The other ranks wait and get its result. If it fails anywhere, it raises on every rank.
    """
    rank = worker().rank
    if per not in ("node", "cluster"):
        raise UsageError(f'per={per!r} is not known. Choose "node" or "cluster".')
    if not callable(fn):
        raise UsageError("hvdnb.once takes a function, not its result: once(lambda: work(...)).")
    hosts = exchange.gather(socket.gethostname())
    leader = hosts.index(hosts[rank]) if per == "node" else 0
    packed_result = packed_error = own_error = None
    if rank == leader:
        try:
            result = fn()
            packed_result = _pack_result(result)
        except Exception as error:
            own_error, packed_error = error, _pack_error(error)
    outcomes = exchange.gather((packed_result, packed_error))
    if own_error:
        own_error.add_note(_origin(rank, hosts))
        raise own_error
    for origin, (_, packed) in enumerate(outcomes):
        if packed:
            foreign_error = pickle.loads(packed)
            foreign_error.add_note(_origin(origin, hosts))
            raise foreign_error
    return result if rank == leader else pickle.loads(outcomes[leader][0])


def _origin(rank: int, hosts: list[str]) -> str:
    return f"(in hvdnb.once, on rank {rank} at {hosts[rank]})"


def _pack_result(result: object) -> bytes:
    try:
        return cloudpickle.dumps(result)
    except Exception as error:
        raise UsageError(
            f"The result of hvdnb.once cannot be sent to the other ranks ({error}). "
            "Return plain data, such as a path."
        ) from None


def _pack_error(error: Exception) -> bytes:
    try:
        packed = cloudpickle.dumps(error)
        pickle.loads(packed)  # Many exception classes pickle, but cannot be rebuilt.
        return packed
    except Exception:
        return pickle.dumps(HvdnbError(f"{type(error).__name__}: {error}"))
