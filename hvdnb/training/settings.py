"""Arguments that must be the same on all ranks. Where they differ, rank 0's are used."""

from collections.abc import Sequence
from typing import Any

from hvdnb.worker import exchange
from hvdnb.worker.context import note

HOW_TO_SWEEP = "All ranks train one model together. For a sweep, use %%hvd --sweep lr=0.1,0.01."


def note_replaced(names: Sequence[str]) -> None:
    shown = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
    note(f"the ranks differ in {shown}; rank 0's settings replace the others'. {HOW_TO_SWEEP}")


def of_rank_0(**values: Any) -> dict[str, Any]:
    """A collective."""
    first, *others = exchange.gather(values)
    if differing := [name for name in first if any(o[name] != first[name] for o in others)]:
        note_replaced([f"{name} ({first[name]!r:.40} on rank 0)" for name in differing])
    return first
