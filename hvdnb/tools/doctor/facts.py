"""What is known about a host. Workers send these to the notebook."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Failure:
    """Why a step of the probe gave no answer."""

    kind: str  # "absent", "error", "crash" or "hang"
    text: str


@dataclass(frozen=True)
class SoftwareFacts:
    """What Python loads. `versions` is keyed by display name, `failures` by the probe's step."""

    versions: dict[str, str] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    mpi_libraries: list[str] = field(default_factory=list)  # all that one process has loaded
    horovod_has_nccl: bool | None = None  # None unless Horovod loads
    tensorflow_has_cuda: bool = False
    tensorflow_gpus: int | None = None  # None unless TensorFlow answers
    torch_gpus: int | None = None  # None unless PyTorch is asked, and loads


@dataclass(frozen=True)
class LauncherFacts:
    """The MPI that a start would use, and the library that Horovod links to."""

    mpiexec: str
    flavour: str
    version: str
    library: str
    horovod_library: str | None = None


@dataclass(frozen=True)
class PortFacts:
    """One port of an InfiniBand or Omni-Path card."""

    name: str  # such as "mlx5_0:1"
    fabric: str  # "InfiniBand", "Omni-Path", or another link layer such as "Ethernet"
    state: str  # "ACTIVE", "ARMED", "INIT" or "DOWN"
    physical_state: str  # such as "LinkUp", "Polling" or "Disabled"
    gigabits: float


@dataclass(frozen=True)
class Limit:
    """None stands for unlimited."""

    soft: int | None
    hard: int | None


@dataclass(frozen=True)
class Striping:
    """How Lustre spreads a file over its servers."""

    subject: str  # the file or folder whose layout this is
    count: int  # -1 for all storage targets
    size: int


@dataclass(frozen=True)
class Storage:
    """The file system under a data path."""

    path: str
    file_system: str = "unknown"
    striping: Striping | None = None
    error: str | None = None  # about the path, or on Lustre about its striping


@dataclass(frozen=True)
class HostFacts:
    """All that the doctor has gathered on one host."""

    name: str
    software: SoftwareFacts
    launcher: LauncherFacts | Failure | None  # None on a worker, whose launcher has done its job
    has_avx: bool | None  # None where the CPU is no x86, or does not say
    gpus: int
    nccl_of_build: str | None
    can_build_nccl: bool
    ports: list[PortFacts]
    open_files: Limit
    locked_memory: Limit
    storage: list[Storage]
    nccl_wheels: tuple[str, ...] = ()
    has_amd_gpus: bool = False


@dataclass(frozen=True)
class LinkFacts:
    """From rank 0 to `rank`. The figures are None if that rank did not answer."""

    rank: int
    seconds: float | None
    bytes_per_second: float | None
