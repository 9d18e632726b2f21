"""The number in a logged value, whichever framework made it."""

from typing import Any


def as_float(value: Any) -> float | None:
    """None if it is not one number."""
    try:
        return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        return None
