"""What a notebook asks of the coordinator, and what that tells notebooks through files."""

import signal
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from hvdnb.config.spec import ClusterSpec
from hvdnb.placement.layout import Placement
from hvdnb.placement.topology import Topology
from hvdnb.protocol import codec
from hvdnb.protocol.cluster_folder import KEY_FOLDER
from hvdnb.system.files import write_privately
from hvdnb.system.processes import ProcessId

# The output of the launcher, of mpiexec and of the controller.
LAUNCH_LOG = "launch.log"
# Says what could not be given back, and how to end it.
LEFT_BEHIND = "left_behind.txt"
# Touched while the coordinator lives, for hosts that share the folder and cannot see its process.
HEARTBEAT_FILE = "alive"
HEARTBEAT_SECONDS = 60.0
TICKET_FILE = f"{KEY_FOLDER}/security/keeper.json"
ENGINE_FILE = f"{KEY_FOLDER}/security/ipcontroller-engine.json"
_STATE_FILE = "state.json"
# Ends the workers, and keeps their hosts. Only for a coordinator whose state says `can_restart`.
RESTART_SIGNAL = signal.SIGUSR1
# In the folder of workers that have ended: the request for the next ones, and then its trace.
_SUCCESSOR_FILE, _SUCCEEDED_FILE = "next.json", "succeeded"


@dataclass(frozen=True)
class ClusterRequest:
    """What to start, and the process with which it ends unless it is kept."""

    spec: ClusterSpec
    owner: ProcessId | None


@dataclass(frozen=True)
class Successor:
    """A notebook's request for new workers, on hosts that a coordinator has kept."""

    request: ClusterRequest
    folder: str
    environment: dict[str, str]
    working_folder: str

    def offer(self, ended: Path) -> None:
        write_privately(ended / _SUCCESSOR_FILE, codec.encode(self))

    @staticmethod
    def is_offered(ended: Path) -> bool:
        return (ended / _SUCCESSOR_FILE).exists()

    @classmethod
    def take(cls, ended: Path) -> "Successor | None":
        try:
            text = (ended / _SUCCESSOR_FILE).read_text()
        except FileNotFoundError:
            return None
        (ended / _SUCCEEDED_FILE).touch()
        cls.withdraw(ended)  # The environment may hold secrets.
        return codec.decode(text, cls)

    @staticmethod
    def withdraw(ended: Path) -> None:
        (ended / _SUCCESSOR_FILE).unlink(missing_ok=True)

    @staticmethod
    def was_taken(ended: Path) -> bool:
        return (ended / _SUCCEEDED_FILE).exists()


@dataclass
class State:
    """How far a cluster's start has come, and where it runs."""

    # What a start is waiting for.
    stage: str = ""
    # Empty until the hosts have answered.
    placements: list[Placement] = field(default_factory=list)
    # By host.
    topologies: dict[str, Topology] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    network: str | None = None
    # The scheduler's job, and the Unix time of its limit.
    job: str | None = None
    ends_at: float | None = None
    is_queued: bool = False
    # Whether the hosts can outlive these workers. Once they have: until which Unix time.
    can_restart: bool = False
    held_until: float | None = None
    # After a failure: whether the variables are being rescued, and which ranks are past that.
    is_rescuing: bool = False
    gone_ranks: list[int] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "State":
        with suppress(OSError, ValueError):
            return codec.decode((folder / _STATE_FILE).read_text(), cls)
        return cls()

    def write(self, folder: Path) -> None:
        write_privately(folder / _STATE_FILE, codec.encode(self))
