"""What the coordinator needs of a launcher."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hvdnb.agent.ticket import Rendezvous, Ticket
from hvdnb.config.hosts import Host
from hvdnb.config.spec import ClusterSpec
from hvdnb.placement.topology import Topology
from hvdnb.protocol.endings import Ending
from hvdnb.system.processes import python_command

# A job that has queued for hours is not given up over a slow module or a cold file system.
SCHEDULED_HOST_SECONDS = 600.0


@dataclass(frozen=True)
class JobNews:
    """Where a scheduler's job stands, for the user."""

    # Such as "Slurm job 7".
    job: str | None = None
    # While it is queued: what it waits for.
    waits: str = ""
    # The Unix time of its limit.
    ends_at: float | None = None


class Launcher(ABC):
    """Gets hosts, starts one agent on each, and gives the hosts back."""

    is_remote = True
    # Whether new hosts would have to be queued for, so that these are kept for a restart.
    keeps_hosts = False
    # Whether the hosts run an image that has been set up beforehand.
    brings_horovod = False
    rendezvous: Rendezvous | None = None

    def __init__(self, spec: ClusterSpec, folder: Path) -> None:
        self._spec = spec
        self._folder = folder
        # In rank order; empty until a scheduler has chosen them.
        self.hosts: list[Host] = []
        self.news = JobNews()

    @classmethod
    def in_surrounding_job(cls, spec: ClusterSpec, folder: Path) -> "Launcher | None":
        """A launcher for the scheduler's job that this process runs in, if that can serve."""
        return None

    @abstractmethod
    def describe(self) -> str:
        """What `start` runs, as a shell script or as manifests."""

    @abstractmethod
    def start(self, ticket: Ticket) -> None: ...

    @abstractmethod
    def check(self, absent: list[str]) -> None:
        """Raises if an agent can no longer come. `absent` are the hosts that have not answered."""

    def rehearse(self) -> None:  # noqa: B027
        """Raises if a start would fail at once. Starts nothing."""

    def assumed_hosts(self) -> list[Host]:
        """For a plan made without starting."""
        return self.hosts

    def assumed_gpus(self) -> int:
        """How many each host is asked for."""
        return 0

    def environment(self) -> Mapping[str, str | None]:
        """The notebook's variables that would not reach the hosts by themselves. None unsets."""
        return {}

    def connect_seconds(self) -> float:
        """How long the agents may take to call, once the hosts are known."""
        return self._spec.connect_timeout

    def is_preparing_hosts(self) -> bool:
        """While this holds, the agents' time does not run."""
        return False

    def hurry(self) -> None:  # noqa: B027
        """An agent has called, so the scheduler has news."""

    def last_output(self, host: str) -> str:
        """The last words of the program that was to reach the host."""
        return ""

    def usable(self, host: str, topology: Topology) -> Topology:
        """What the workers may count on, of all that a host shows."""
        return topology

    def explain_end(self, ending: Ending) -> Ending:
        """Why the scheduler ended the job, if it did. Otherwise the coordinator's `ending`."""
        return ending

    def stop(self) -> None:  # noqa: B027
        """Gives back what outlives the coordinator's children."""

    @property
    def _python(self) -> str | None:
        """On the hosts, outside any container."""
        return None if self._spec.container else self._spec.python

    def _agent_command(self) -> list[str]:
        return python_command("hvdnb.agent", self._folder, python=self._python)
