"""Moves packed values between the notebook and one rank, a few pieces at a time."""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from hvdnb.client.connection import Connection
from hvdnb.errors import UsageError
from hvdnb.protocol import shared_memory
from hvdnb.protocol.requests import Discard, Done, Download, Reaches, Reply, Upload
from hvdnb.serialization import CHUNK, check_memory, padded, unpack
from hvdnb.system.memory_files import MemoryFile

# No more, or a slot would be written again before its piece has been taken.
_PIECES_IN_FLIGHT = shared_memory.SLOTS


def _results(connection: Connection, requests: Iterable[Future[Reply]]) -> Iterator[Reply]:
    in_flight: deque[Future[Reply]] = deque()
    for request in requests:
        in_flight.append(request)
        if len(in_flight) == _PIECES_IN_FLIGHT:
            yield connection.result(in_flight.popleft())
    yield from map(connection.result, in_flight)


def upload(connection: Connection, rank: int, parts: Sequence[memoryview]) -> None:
    sizes = [part.nbytes for part in parts]

    def requests(way: MemoryFile | None) -> Iterator[Future[Done]]:
        for number, (offset, piece) in enumerate(_pieces(parts)):
            first = None if offset else sizes
            if way:
                slot = number % shared_memory.SLOTS
                shared_memory.put(way, slot, piece)
                yield from connection.send([rank], Upload(offset, first, (way, slot, len(piece))))
            else:
                yield from connection.send([rank], Upload(offset, first), [piece])

    def reaches(way: MemoryFile) -> bool:
        return connection.result(connection.send([rank], Reaches(way))[0]).answer

    try:
        with shared_memory.opened() if sum(sizes) > CHUNK else nullcontext() as way:
            deque(_results(connection, requests(way if way and reaches(way) else None)), maxlen=0)
    except BaseException:
        connection.send([rank], Discard())
        raise


def _pieces(parts: Sequence[memoryview]) -> Iterator[tuple[int, memoryview]]:
    """Offsets and data. Small parts share a piece; large ones are not copied."""
    offset, gathered = 0, bytearray()
    for part in parts:
        size = padded(part.nbytes)
        if gathered and len(gathered) + size > CHUNK:
            yield offset - len(gathered), memoryview(gathered)
            gathered = bytearray()
        if size <= CHUNK:
            gathered += part
            gathered += bytes(size - part.nbytes)
        else:
            for start in range(0, part.nbytes, CHUNK):
                yield offset + start, part[start : start + CHUNK]
        offset += size
    if gathered:
        yield offset - len(gathered), memoryview(gathered)


def download(connection: Connection, rank: int, sizes: Sequence[int]) -> list[bytearray]:
    places = [(part, start) for part, size in enumerate(sizes) for start in range(0, size, CHUNK)]
    requests = (connection.send([rank], Download(p, o))[0] for p, o in places)
    try:
        check_memory(sum(sizes), "The notebook")
        parts = [bytearray(size) for size in sizes]
        for (part, start), piece in zip(places, _results(connection, requests), strict=True):
            parts[part][start : start + len(piece)] = piece
        return parts
    finally:
        connection.send([rank], Discard())


def rebuild(connection: Connection, parts: Sequence[bytearray]) -> dict[str, Any]:
    """The values of a download."""
    try:
        with _tensorflow_noise_to(connection.record.folder / "notebook.log"):
            return unpack(parts)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"The value cannot be rebuilt in the notebook ({type(error).__name__}: {error}). "
            "Import or define what it needs here, or pull its plain data."
        ) from None


@contextmanager
def _tensorflow_noise_to(path: Path) -> Iterator[None]:
    """The first pulled model or tensor loads TensorFlow here, which greets on descriptor 2."""
    if "tensorflow" in sys.modules:
        yield
        return
    with path.open("ab") as log:
        original = os.dup(2)
        try:
            os.dup2(log.fileno(), 2)
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
