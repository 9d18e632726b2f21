"""What a job needs of its ranks, whether MPI or tf.distribute connects them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hvdnb.protocol.events import Failed, Finished


@dataclass
class Outcome:
    """How one rank's share of a step has ended."""

    failure: Failed | None = None
    is_stalled: bool = False
    place: str | None = None
    finished: Finished = field(default_factory=Finished)


class Group(ABC):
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
    def run(self, work: Callable[[], None]) -> Outcome:
        """All ranks call this together."""

    @abstractmethod
    def leave(self) -> None:
        """All ranks call this together, and then exit."""
