"""The end of a cell's output, as a notebook would show it by now."""

import json
from collections import deque
from collections.abc import Sequence
from itertools import count

from hvdnb.client.merge import Entry
from hvdnb.config.values import count_of, format_size
from hvdnb.journal.run import Display, Line

# Each has its own room, so that figures and text do not push each other out.
ROOM = {"line": 256 * 1024, "display": 2 * 1024**2}
# What a line costs in the file, beyond its text.
_LINE_OVERHEAD = 64


class OutputTail:
    """Drops the oldest lines and displays. `shown_ranks` are those whose output is added."""

    def __init__(self, shown_ranks: Sequence[int]) -> None:
        self._shown_ranks = shown_ranks
        self._numbers = count()
        self._clear()

    def _clear(self) -> None:
        self._items: dict[int, Line | Display] = {}
        self._sizes: dict[int, int] = {}
        self._display_ids: dict[int, str | None] = {}
        self._order: dict[str, deque[int]] = {kind: deque() for kind in ROOM}
        self._used = dict.fromkeys(ROOM, 0)
        self._dropped = dict.fromkeys(ROOM, 0)
        self._clears_at_next = False

    def items(self) -> list[Line | Display]:
        dropped = [count_of(number, kind) for kind, number in self._dropped.items() if number]
        notice = Line("stderr", "", f"[the journal leaves out the first {' and '.join(dropped)}]")
        return [notice, *self._items.values()] if dropped else list(self._items.values())

    def add(self, entry: Entry) -> None:
        if self._clears_at_next:
            self._clear()
        label, size = entry.label(self._shown_ranks), len(entry.text)
        if entry.kind in ("stdout", "stderr"):
            line = Line("stdout" if entry.kind == "stdout" else "stderr", label, entry.text)
            self._append("line", line, size + _LINE_OVERHEAD)
            return
        content = json.loads(entry.text)
        if entry.kind == "clear_output":
            if content["wait"]:
                self._clears_at_next = True
            else:
                self._clear()
            return
        display = Display(label, content["data"], content["metadata"] or {})
        if size > ROOM["display"]:
            notice = f"[the journal leaves out a display of {format_size(size)}]"
            display, size = Display(label, {"text/plain": notice}, {}), len(notice)
        display_id = (content["transient"] or {}).get("display_id")
        if entry.kind == "update":
            self._update(display_id, display, size)
        else:
            self._display_ids[self._append("display", display, size)] = display_id

    def _append(self, kind: str, item: Line | Display, size: int) -> int:
        number = next(self._numbers)
        self._items[number], self._sizes[number] = item, size
        self._order[kind].append(number)
        self._used[kind] += size
        self._make_room(kind)
        return number

    def _update(self, display_id: str | None, display: Display, size: int) -> None:
        for number, known in self._display_ids.items():
            if known == display_id:
                self._used["display"] += size - self._sizes[number]
                self._items[number], self._sizes[number] = display, size
        self._make_room("display")

    def _make_room(self, kind: str) -> None:
        # The latest always stays. A worker sends no line above its own limit for text.
        while self._used[kind] > ROOM[kind] and len(self._order[kind]) > 1:
            number = self._order[kind].popleft()
            del self._items[number]
            self._display_ids.pop(number, None)
            self._used[kind] -= self._sizes.pop(number)
            self._dropped[kind] += 1
