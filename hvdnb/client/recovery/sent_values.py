"""What the notebook has pushed or scattered, which a rank that dies can be sent again."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from hvdnb.client import scattering

# Anything larger is freed when the user lets go of it.
_LARGEST_HELD = 16 * 1024**2


class SentValues:
    """The latest for each name."""

    def __init__(self) -> None:
        self._values: dict[str, tuple[Callable[[], Any], bool]] = {}

    def __contains__(self, name: object) -> bool:
        return (
            isinstance(name, str) and name in self._values and self._values[name][0]() is not None
        )

    def note(self, values: Mapping[str, Any], is_scattered: bool) -> None:
        for name, value in values.items():
            self._values[name] = _reference_to(value), is_scattered

    def for_rank(self, name: str, rank: int, size: int) -> Any:
        reference, is_scattered = self._values[name]
        value = reference()
        return scattering.split({name: value}, size)[rank][name] if is_scattered else value


def _reference_to(value: Any) -> Callable[[], Any]:
    size = getattr(value, "nbytes", None)
    if not (isinstance(size, int) and size <= _LARGEST_HELD):
        with suppress(TypeError):  # A list or a dict can only be held.
            return weakref.ref(value)
    return lambda: value
