"""What a worker needs of its framework. The back ends are in `hvdnb.backends`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hvdnb.config.spec import ClusterSpec
from hvdnb.placement.layout import Placement
from hvdnb.protocol.events import Stalled
from hvdnb.worker.rescue.framework_objects import FrameworkObjects

if TYPE_CHECKING:
    from hvdnb.worker.supervisor import Supervisor

Ranks = tuple[int, ...]


@dataclass(frozen=True)
class RankSetup:
    """What a back end's `load` is told."""

    spec: ClusterSpec
    placement: Placement
    # The variable that lists the visible GPUs.
    gpu_mask: str
    # MPI's communicator of all ranks.
    world: Any
    # At which the other hosts reach this one.
    address: str
    spans_hosts: bool
    # Whether HOROVOD_CYCLE_TIME is hvdnb's choice, and not the user's.
    our_cycle_time: bool


class Activity:
    """What a framework's collectives are doing. This base is for a framework that has none."""

    # False if some of them cannot be seen.
    is_complete = True

    def queue_counts(self) -> tuple[int, int]:
        """How many have begun, and how many have ended. While these differ, the rank waits."""
        return 0, 0

    def may_be_waiting(self) -> bool:
        """Whether the main thread is inside one that is not counted."""
        return False

    def waited_seconds(self) -> float:
        """For how long, in all, one has waited for the other ranks."""
        return 0.0

    def communicated_seconds(self) -> float:
        return 0.0

    def in_flight(self) -> int:
        """How many a GPU has been given, and has not finished."""
        return 0

    def cpu_seconds(self) -> float:
        """Of the threads that run them, which may spin while the rank is stuck."""
        return 0.0

    def record_spans(self, buffer: Any) -> int:
        """Fills an array with rows of activity, start and end. Returns the last one's count."""
        return 0


class Backend(ABC):
    """A framework in a worker. The supervisor's thread calls `begin_job`, `end_job` and `abort`
    on all ranks in the same order, so these may be collectives."""

    stall_remedy = Stalled.remedy

    def __init__(self, setup: RankSetup) -> None:
        self.activity = Activity()
        self.objects = FrameworkObjects()
        # For the user, in the cluster's status.
        self.notes: list[str] = []

    @abstractmethod
    def install(self, supervisor: "Supervisor") -> dict[str, Any]:
        """Once, when the worker is complete. Returns the names that cells see, such as `hvd`."""

    def begin_job(self) -> None:  # noqa: B027
        """Makes the framework's collectives ready."""

    def end_job(self) -> None:  # noqa: B027
        """Leaves nothing running that would use a core while the worker is idle."""

    def abort(self) -> None:  # noqa: B027
        """Makes every pending and later collective of this job raise."""

    def recover(self, error: BaseException) -> None:  # noqa: B027
        """On the main thread, after the job's code has raised."""

    def add_process_sets(self, sets: Iterable[Ranks]) -> None:
        """For a framework whose code asks the supervisor for groups of ranks."""
        raise NotImplementedError

    @abstractmethod
    def regroup(self, ranks: Ranks, comm: Any) -> None:
        """On these ranks, between jobs. Until the next call they are all the ranks there are."""

    def for_trial(self, seed: int) -> AbstractContextManager[None]:
        """Seeds the framework's own generator, and puts its global settings back afterwards."""
        return nullcontext()

    def untraced(self, value: Any) -> Any:
        """For a function that keeps traces, a copy without them. None for any other value."""
        return None

    def shard(self, data: Any, even: bool) -> Any:
        """`hvdnb.shard` for the framework's own kinds of data. None for any other."""
        return None
