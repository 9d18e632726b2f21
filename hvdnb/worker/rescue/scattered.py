"""Which variables are a rank's rows of scattered data."""

from collections.abc import Iterable, Mapping
from typing import Any


class Scattered:
    """A name stays one while it has as many rows, as after `x = x / 255`."""

    def __init__(self) -> None:
        self._rows: dict[str, int | None] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._rows

    def note(self, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        self._rows |= {name: _rows_of(namespace[name]) for name in names if name in namespace}

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._rows.pop(name, None)

    def check(self, namespace: Mapping[str, Any]) -> None:
        self.forget([n for n, rows in self._rows.items() if _rows_of(namespace.get(n)) != rows])


def _rows_of(value: Any) -> int | None:
    if isinstance(value, list | tuple | range):
        return len(value)
    shape = getattr(value, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape else None
