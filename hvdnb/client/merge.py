"""Merges the ranks' output as it arrives, so that what all of them say shows once."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hvdnb.config.values import format_indices

# How long a line waits for the other ranks to say the same, and how long if they have meanwhile
# said something else.
HOLD_SECONDS = 1.0
SHORT_HOLD_SECONDS = 0.25

_Item = tuple[str, str]


class Entry(NamedTuple):
    """A line or a display, and the ranks that produced it."""

    kind: str
    text: str
    ranks: list[int]
    # In a sweep, this stands in place of the ranks.
    origin: str = ""

    def label(self, shown_ranks: Sequence[int]) -> str:
        """What goes before the text, unless all ranks have produced it."""
        if self.origin:
            return f"[{self.origin}] "
        return "" if len(self.ranks) == len(shown_ranks) else f"[{format_indices(self.ranks)}] "


class Merger:
    """Holds output back briefly, so that what all ranks say alike is shown once."""

    def __init__(self, ranks: Iterable[int], merge: bool = True) -> None:
        self._queues: dict[int, deque[tuple[_Item, float]]] = {rank: deque() for rank in ranks}
        self._merge = merge
        # For each held item, how often each rank has it in its queue.
        self._holders: dict[_Item, Counter[int]] = {}

    def add(self, rank: int, kind: str, text: str, now: float) -> None:
        if rank in self._queues:
            self._queues[rank].append(((kind, text), now))
            self._holders.setdefault((kind, text), Counter())[rank] += 1

    def take(self, now: float) -> list[Entry]:
        """The entries that are ready to show. At the end of a job, `now` is infinity."""
        entries = []
        while found := self._next(now):
            item, ranks = found
            for rank in ranks:
                self._queues[rank].popleft()
            self._holders[item] -= Counter(ranks)
            if not self._holders[item]:
                del self._holders[item]
            if self._merge:
                entries.append(Entry(*item, ranks))
            else:
                entries += [Entry(*item, [rank]) for rank in ranks]
        return entries

    def _next(self, now: float) -> tuple[_Item, list[int]] | None:
        heads: dict[_Item, list[int]] = {}
        for rank, queue in self._queues.items():
            if queue:
                heads.setdefault(queue[0][0], []).append(rank)
        all_spoke = all(self._queues.values())
        hold = (
            0
            if all_spoke and len(heads) == 1
            else SHORT_HOLD_SECONDS
            if all_spoke
            else HOLD_SECONDS
        )
        # An item that another rank is about to say waits, unless all of them wait for each other.
        free = [head for head in heads.items() if len(head[1]) == len(self._holders[head[0]])]
        for item, ranks in free or heads.items():
            if now >= min(self._queues[rank][0][1] for rank in ranks) + hold:
                return item, ranks
        return None
