"""Matches what a checkpoint has under a path with what the model has there now."""

from collections.abc import Mapping
from typing import Any


def paired(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """The saved entries under the current paths. A dict's keys may be names that Keras numbers
    anew in each run, so among as many entries under other paths the order decides."""
    if set(saved) != set(current) and _outlines(saved) == _outlines(current):
        return dict(zip(current, saved.values(), strict=True))
    return {path: saved[path] for path in current if path in saved}


def _outlines(entries: Mapping[str, Any]) -> list[str]:
    return [path.partition("[")[0] for path in entries]
