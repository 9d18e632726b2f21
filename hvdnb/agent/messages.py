"""What the coordinator and its agents say to each other, and what a notebook asks an agent."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from msgspec import Struct

from hvdnb.agent.inventory import Inventory
from hvdnb.config.spec import ClusterSpec
from hvdnb.protocol.endings import Ending
from hvdnb.protocol.worker_config import WorkerConfig


class Message(Struct, tag=str.lower, omit_defaults=True):
    """Travels as JSON, with its class's name as its `type`."""


class Knock(Message):
    """An agent's first message, sent to each address of the coordinator until one answers."""

    protocol: int = 1


class Welcome(Message):
    """Begins a generation of workers. The first one answers a `Knock`."""

    spec: ClusterSpec
    # None unsets a variable.
    environment: dict[str, str | None]
    working_folder: str
    python: str
    is_remote: bool
    # Whether the agent is to wait for another `Welcome` once these workers have ended.
    may_stay: bool


class Here(Message):
    """The agent has chosen its connection. `name` is what the launcher calls its host."""

    name: str


class Surveyed(Message):
    """What the agent's host has, and notes for the user."""

    inventory: Inventory
    notes: list[str]


@dataclass(frozen=True)
class HostPlan:
    """One host's part of a launch."""

    config: WorkerConfig
    # Environment variables that yield to the user's own, and those that don't.
    defaults: dict[str, str]
    settings: dict[str, str]
    # The other hosts' addresses, which may connect to MPI's ports.
    peers: list[str]


class Prepare(Message):
    """Makes the host ready for its workers."""

    plan: HostPlan


class WriteFile(Message):
    """Puts a private file into the host's folder."""

    name: str
    text: str


class StartMpiexec(Message):
    """For the first host's agent."""

    command: list[str]
    needs_relay: bool


class StartDaemon(Message):
    """mpiexec's shell command for a host. The coordinator passes it on to that host's agent."""

    hostname: str
    text: str


class ChildOutput(Message):
    """What mpiexec or its daemon has printed."""

    text: str


class LogLines(Message):
    """New lines of hvdnb's own log on another host."""

    text: str


class Topic(StrEnum):
    """What an agent can do for a notebook, whatever the workers are doing."""

    INTERRUPT = "interrupt"
    STACK = "stack"
    USAGE = "usage"
    LOG = "log"


class Ask(Message):
    """From a notebook to the agent of a rank. The coordinator adds who is asking."""

    operation: Topic
    rank: int
    # Of the log's end, in bytes.
    size: int = 0
    asker: str = ""


class Answer(Message):
    """To an `Ask`: a stack, the host's `Usage` by rank, or a log's end. None if there is none."""

    rank: int
    answer: Any
    asker: str = ""


class Ping(Message):
    """That it can be sent tells the coordinator that the agent is there."""


class Stop(Message):
    """Ends all that the agent has started, and `for_good` the agent too."""

    for_good: bool


class Leaving(Message):
    """The agent ends its workers, and hands in their logs. `ending` is None after a `Stop`."""

    ending: Ending | None
    logs: dict[int, str]


class Saving(Message):
    """The ranks of a batch job are still writing a checkpoint."""


class RanksGone(Message):
    """While the others are kept for a rescue: the host's ranks that no longer run."""

    ranks: list[int]


class Gone(Message):
    """The workers have gone. `first_cause` is a death on this host that no other has caused."""

    first_cause: Ending | None
    stays: bool


ToAgent = Welcome | Prepare | WriteFile | StartMpiexec | StartDaemon | Ask | Ping | Stop
ToCoordinator = (
    Knock
    | Here
    | Surveyed
    | StartDaemon
    | ChildOutput
    | LogLines
    | Ask
    | Answer
    | Leaving
    | RanksGone
    | Saving
    | Gone
)
