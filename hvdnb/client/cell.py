"""A `%%hvd` cell with its flags."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Ranks = int | str | Iterable[int] | None


@dataclass(frozen=True)
class Cell:
    """A `%%hvd` cell with its flags."""

    source: str
    # What tracebacks call it.
    name: str
    inputs: dict[str, Any] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    deliver: Callable[[dict[str, Any]], None] = lambda values: None
    ranks: Ranks = None
    show: str | int = "merged"
    background: bool = False
    checks_drift: bool = True
    timeline: Path | None = None
    # The values of each name, for a sweep.
    sweep: dict[str, list[Any]] = field(default_factory=dict)
    per_trial: int = 1
