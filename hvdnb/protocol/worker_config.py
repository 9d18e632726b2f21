"""What a host's workers are told, through a file in that host's folder."""

from dataclasses import dataclass
from pathlib import Path

from hvdnb.config.spec import ClusterSpec
from hvdnb.placement.layout import Placement
from hvdnb.protocol import codec
from hvdnb.system.processes import ProcessId

CONFIG_FILE = "workers.json"
# Names the host's folder where that is not the cluster's own, on the notebook's host.
FOLDER_VARIABLE = "HVDNB_HOST_FOLDER"


@dataclass(frozen=True)
class WorkerConfig:
    """The options, places and network address of one host's workers."""

    spec: ClusterSpec
    size: int
    # Of this host's ranks.
    placements: dict[int, Placement]
    gpu_mask: str
    # At which the other hosts reach this one.
    address: str
    mpiexec: str
    our_cycle_time: bool
    # Takes the interpreter's arguments and runs them in the container; empty without one.
    container: list[str]
    container_variables: dict[str, str]
    # The scheduler's, which are hidden from MPI while it starts.
    job_variables: dict[str, str]
    # Whether the workers' variables are rescued when one dies.
    rescues: bool
    # The host's agent, which fills this in.
    agent: ProcessId | None = None

    @classmethod
    def read(cls, folder: Path) -> "WorkerConfig":
        return codec.decode((folder / CONFIG_FILE).read_text(), cls)
