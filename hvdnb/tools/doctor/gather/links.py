"""Times messages from rank 0 to chosen ranks. Runs on all workers.

Nothing here blocks inside MPI: a rank that did could be freed from a dead link, or from a peer
that was interrupted, only by a restart.
"""

import os
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from hvdnb.tools.doctor.facts import LinkFacts

_SECONDS_IN_ALL = 2.0
_SECONDS_PER_LINK = 0.3
_PATIENCE = 2.0  # for one message, of which the first also opens the connection
_LAST_START = _SECONDS_IN_ALL + _PATIENCE
_MORE, _LAST = 1, 2

# MPI may still use the buffers of these requests.
_abandoned: list[Any] = []


def choose_peers(host_of_rank: Sequence[str]) -> list[int]:
    """The next rank on rank 0's host, and the first on every other."""
    first: dict[str, int] = {}
    for rank, host in enumerate(host_of_rank[1:], start=1):
        first.setdefault(host, rank)
    return list(first.values())


def measure_links(peers: Sequence[int]) -> list[LinkFacts]:
    """On rank 0, a link for each peer that there was time for."""
    mpi = import_module("mpi4py.MPI")
    comm, request = mpi.COMM_WORLD.Idup()
    try:
        _complete(request, 5 * _PATIENCE, nap=0.001)
    except TimeoutError:
        return [LinkFacts(peer, None, None) for peer in peers]
    # Smaller for many hosts, so that even a slow network takes only seconds.
    payload_size = max(2**18, min(2**22, 2**26 // len(peers)))
    try:
        if comm.rank == 0:
            return _lead(comm, peers, bytearray(payload_size))
        if comm.rank in peers:
            with suppress(TimeoutError):  # Rank 0 reports it.
                _answer(comm, bytearray(payload_size), mpi.Status())
        return []
    finally:
        comm.Free()


def _lead(comm: Any, peers: Sequence[int], payload: bytearray) -> list[LinkFacts]:
    links, began = [], time.monotonic()
    seconds = min(_SECONDS_PER_LINK, _SECONDS_IN_ALL / len(peers)) / 2
    for peer in peers:
        if time.monotonic() - began > _LAST_START:
            break
        try:
            _round_trip(comm, peer, b"")
            latency = statistics.median(_round_trips(comm, peer, b"", seconds)) / 2
            fastest = min(_round_trips(comm, peer, payload, seconds))
            _round_trip(comm, peer, b"", _LAST)
            links.append(LinkFacts(peer, latency, len(payload) / fastest))
        except TimeoutError:
            links.append(LinkFacts(peer, None, None))
    return links


def _round_trips(comm: Any, peer: int, message: bytes | bytearray, seconds: float) -> list[float]:
    due = time.monotonic() + seconds
    # At least two, since the first use of a buffer also maps and registers its pages.
    times = [_round_trip(comm, peer, message) for _ in range(2)]
    while time.monotonic() < due:
        times.append(_round_trip(comm, peer, message))
    return times


def _round_trip(comm: Any, peer: int, message: bytes | bytearray, tag: int = _MORE) -> float:
    began = time.perf_counter()
    _complete(comm.Isend(message, peer, tag), _PATIENCE)
    _complete(comm.Irecv(bytearray(), peer), _PATIENCE)
    return time.perf_counter() - began


def _answer(comm: Any, buffer: bytearray, status: Any) -> None:
    # Napping until its turn leaves the cores to the pair that is being timed.
    _complete(comm.Irecv(buffer, 0), _LAST_START + _PATIENCE, status, nap=0.001)
    while True:
        _complete(comm.Isend(b"", 0), _PATIENCE)
        if status.tag == _LAST:
            return
        _complete(comm.Irecv(buffer, 0), _PATIENCE, status)


def _complete(request: Any, seconds: float, status: Any = None, nap: float = 0) -> None:
    began = time.monotonic()
    try:
        while not request.Test(status):
            waited = time.monotonic() - began
            if waited > seconds:
                raise TimeoutError
            if nap:
                time.sleep(nap)
            elif waited > 20e-6:  # The peer may be waiting for this very core.
                os.sched_yield()
    except BaseException:
        _abandoned.append(request)
        raise
