"""What a notebook asks of the coordinator, and what that tells notebooks through files."""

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
TICKET_FILE = f"{KEY_FOLDER}/security/keeper.json"
ENGINE_FILE = f"{KEY_FOLDER}/security/ipcontroller-engine.json"
_STATE_FILE = "state.json"


@dataclass(frozen=True)
class ClusterRequest:
    """What to start, and the process with which it ends unless it is kept."""

    spec: ClusterSpec
    owner: ProcessId | None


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

    @classmethod
    def read(cls, folder: Path) -> "State":
        with suppress(OSError, ValueError):
            return codec.decode((folder / _STATE_FILE).read_text(), cls)
        return cls()

    def write(self, folder: Path) -> None:
        write_privately(folder / _STATE_FILE, codec.encode(self))
