"""The end of what each rank has printed in a job, for looking at one rank at a time."""

from collections import deque
from collections.abc import Sequence

_CHARACTERS_IN_ALL = 128 * 1024
_MOST_CHARACTERS = 16 * 1024


class Transcripts:
    """The end of each rank's own output, for the widget's tabs."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self._room = min(_MOST_CHARACTERS, _CHARACTERS_IN_ALL // len(ranks))
        self._lines: dict[int, deque[str]] = {rank: deque() for rank in ranks}
        self._sizes = dict.fromkeys(ranks, 0)
        self._cut: set[int] = set()
        # Rises with every change.
        self.version = 0

    def add(self, rank: int, line: str) -> None:
        if (lines := self._lines.get(rank)) is None:
            return
        lines.append(line[-self._room :])
        self._sizes[rank] += len(lines[-1]) + 1
        while self._sizes[rank] > self._room + 1:
            self._sizes[rank] -= len(lines.popleft()) + 1
            self._cut.add(rank)
        self.version += 1

    def texts(self) -> dict[int, str]:
        start = "[the start is in %hvd logs]"
        return {
            rank: "\n".join([start, *lines] if rank in self._cut else lines)
            for rank, lines in self._lines.items()
        }
