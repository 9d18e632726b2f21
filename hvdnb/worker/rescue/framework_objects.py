"""What a rescue has to know of a framework's objects."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Trainable(NamedTuple):
    """A model, an optimizer or a variable: something whose values training changes."""

    digest: str
    # Whether it was last updated with the gradients of all ranks.
    is_replica: bool
    steps: int = 0


class FrameworkObjects:
    """This base is for a worker without a framework."""

    def describe(self, value: Any) -> Trainable | None:
        """None for any other value."""
        return None

    def stand_in(self, value: Any) -> Any:
        """What to take a digest of, for a value whose pickle differs by process. Else None."""
        return None

    def reduce(self, value: Any) -> Any:
        """For a value that a transfer to the notebook cannot pickle. Else None."""
        return None

    def attachments(self, value: Any) -> Callable[[], None] | None:
        """A call that gives a Keras object's copy what training on a worker has attached."""
        return None

    def settings(self) -> Callable[[], None] | None:
        """A call that gives a new worker the framework's global settings."""
        return None

    def settle(self) -> list[str]:
        """Takes back a step that was broken off. Returns sentences on what that has cost."""
        return []

    def make_equal(self, value: Any, source: int) -> None:
        """On all ranks: gives a `Trainable` the values that it has on rank `source`."""
