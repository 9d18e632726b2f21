"""Asks the ranks that still live for their variables, and stores them.

The coordinator runs this as a process, `python -m ... FOLDER LIMIT`, before it ends workers that
have failed. It needs no notebook for that.
"""

import shutil
import sys
import time
from collections import deque
from concurrent.futures import Future, wait
from pathlib import Path

from hvdnb.client.link import Link
from hvdnb.client.recovery.store import Contents, Store
from hvdnb.config.values import format_size
from hvdnb.coordinator.state import State
from hvdnb.errors import HvdnbError
from hvdnb.protocol.requests import FetchRescued, Hello, Reply, Request, Rescue, RescueState
from hvdnb.protocol.rescue import LIMIT_VARIABLE, Part, Saved

_POLL_SECONDS = 0.02
# Native code may hold the GIL for a while.
_GREETING_SECONDS = 8.0
# For one variable's packing, or one piece's way.
_SILENT_SECONDS = 60.0
_PIECE_BYTES = 2 * 1024**2
_PIECES_IN_FLIGHT = 4
_SPARE_DISK_BYTES = 256 * 1024**2


class _Gone(Exception):
    """With the reason why a rank gives no more."""


class _Collector:
    def __init__(self, folder: Path, limit: int, link: Link) -> None:
        self._folder, self._limit, self._link = folder, limit, link
        self._store = Store(folder)
        self._engines: dict[int, str] = {}
        self._stored: set[Part] = set()

    def run(self, halts: bool, patience: float) -> Contents:
        contents = Contents(len(State.read(self._folder).placements))
        self._store.begin()
        self._greet(contents, halts, patience)
        for rank in sorted(self._engines):
            try:
                contents.ranks[rank] = self._await_packing(rank)
            except _Gone as gone:
                contents.failures[rank] = str(gone)
        for rank, group in _by_worth(contents):
            if problem := self._fetch_group(contents, rank, group):
                _leave_out(contents, rank, group, problem)
        if contents.ranks:
            self._store.finish(contents)
        else:
            self._store.remove()
        return contents

    def _gone_ranks(self) -> set[int]:
        return set(State.read(self._folder).gone_ranks)

    def _greet(self, contents: Contents, halts: bool, patience: float) -> None:
        """Each rank begins to pack as soon as it has answered."""
        engines, give_up_at = self._link.engines(), time.monotonic() + patience
        greetings = dict(zip(self._link.request(engines, Hello()), engines, strict=True))
        while awaited := set(range(contents.size)) - self._engines.keys() - self._gone_ranks():
            if time.monotonic() > give_up_at:
                contents.failures |= dict.fromkeys(awaited, "it did not answer")
                return
            for greeting in wait(greetings, _POLL_SECONDS).done:
                engine = self._engines[greeting.result().rank] = greetings.pop(greeting)
                self._link.request([engine], Rescue(halts))

    def _await_packing(self, rank: int) -> Saved:
        steps, moved_at = -1, 0.0
        while not (state := self._result(rank, self._send(rank, RescueState()))).saved:
            if state.failure:
                raise _Gone(f"its packing failed ({state.failure})")
            if state.steps != steps:
                steps, moved_at = state.steps, time.monotonic()
            elif time.monotonic() > moved_at + _SILENT_SECONDS:
                raise _Gone(f"one of its variables took over {_SILENT_SECONDS:g} s to pickle")
            time.sleep(_POLL_SECONDS)
        return state.saved

    def _fetch_group(self, contents: Contents, rank: int, group: int) -> str:
        """Returns what has kept it from being stored, if anything."""
        parts = set(contents.ranks[rank].groups[group]) - self._stored
        size = sum(part.size for part in parts)
        if parts and rank in contents.failures:
            return f"rank {rank} could not send it: {contents.failures[rank]}"
        if sum(part.size for part in self._stored) + size > self._limit:
            return f"it is past the limit of {format_size(self._limit)} ({LIMIT_VARIABLE})"
        if size > max(1024**2, shutil.disk_usage(self._folder).free - _SPARE_DISK_BYTES):
            return f"the disk of {self._folder} has no room for its {format_size(size)}"
        try:
            for part in parts:
                self._fetch(rank, part)
        except _Gone as gone:
            contents.failures[rank] = str(gone)
            return f"rank {rank} could not send it: {gone}"
        except OSError as error:
            for part in parts - self._stored:
                self._store.path_of(part).unlink(missing_ok=True)
            return f"it could not be written to {self._folder} ({error.strerror})"
        return ""

    def _fetch(self, rank: int, part: Part) -> None:
        in_flight: deque[Future[memoryview]] = deque()
        path = self._store.path_of(part)
        path.touch(mode=0o600)
        with path.open("wb") as file:
            for start in range(0, part.size, _PIECE_BYTES):
                in_flight.append(self._send(rank, FetchRescued(part.name, start, _PIECE_BYTES)))
                if len(in_flight) == _PIECES_IN_FLIGHT:
                    file.write(self._result(rank, in_flight.popleft()))
            file.writelines(self._result(rank, piece) for piece in in_flight)
        self._stored.add(part)

    def _send(self, rank: int, request: Request[Reply]) -> Future[Reply]:
        return self._link.request([self._engines[rank]], request)[0]

    def _result(self, rank: int, future: Future[Reply]) -> Reply:
        give_up_at = time.monotonic() + _SILENT_SECONDS
        while not wait([future], 0.2).done:
            if rank in self._gone_ranks():
                raise _Gone("it died too")
            if time.monotonic() > give_up_at:
                raise _Gone("it stopped answering")
        try:
            return future.result()
        except HvdnbError as error:
            raise _Gone(str(error).splitlines()[-1]) from None


def _by_worth(contents: Contents) -> list[tuple[int, int]]:
    """Ranks and groups: the settings, what was trained, and then the rest from the smallest."""
    ranked = []
    for rank, saved in contents.ranks.items():
        trained = {v.group for v in saved.variables.values() if v.digest and v.digest.states}
        for group, parts in enumerate(saved.groups):
            size = sum(part.size for part in parts)
            ranked.append((group != saved.settings, group not in trained, size, rank, group))
    return [(rank, group) for *_, rank, group in sorted(ranked)]


def _leave_out(contents: Contents, rank: int, group: int, problem: str) -> None:
    saved = contents.ranks[rank]
    saved.groups[group] = []
    if saved.settings == group:
        saved.settings = None
    for name, variable in saved.variables.items():
        if variable.group == group:
            variable.group, variable.problem = None, problem
            contents.left_out[name] = problem


def collect(folder: Path, limit: int, halts: bool, patience: float = _GREETING_SECONDS) -> Contents:
    """With `halts`, the workers are of no more use afterwards."""
    link = Link(folder, lambda job, rank, event: None)
    try:
        return _Collector(folder, limit, link).run(halts, patience)
    except BaseException:
        Store(folder).remove()
        raise
    finally:
        link.close(linger=0)


if __name__ == "__main__":
    collect(Path(sys.argv[1]), int(sys.argv[2]), halts=True)
