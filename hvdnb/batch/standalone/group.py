"""What a job needs of its ranks, whether MPI or tf.distribute connects them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from hvdnb.protocol.events import Event


class Group(ABC):
    """Ranks that another launcher has started."""

    rank: int
    size: int

    @abstractmethod
    def load(self, environment: Mapping[str, str]) -> dict[str, Any]:
        """Loads the frameworks with these variables set. Returns the names that a cell has."""

    @abstractmethod
    def share(self, value: Any, root: int = 0) -> Any:
        """The root's value, on every rank."""

    def collect(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        return [self.share(value, root) for root in range(self.size)]

    @abstractmethod
    def run(self, work: Callable[[], None]) -> list[Event]:
        """All ranks call this together. Returns how this rank's share has ended."""

    @abstractmethod
    def leave(self) -> None:
        """All ranks call this together, and then exit."""
