"""What a worker tells the notebook during a job. The fields are JSON values."""

import logging
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

# The type of the Jupyter messages that carry them.
EVENT = "hvdnb_event"


def is_not_about_signing(record: logging.LogRecord) -> bool:
    """With CURVE, ipyparallel leaves signatures out, and Jupyter would call that insecure."""
    return not record.getMessage().startswith("Message signing is disabled")


@dataclass(frozen=True)
class Event:
    """Something that happened on a rank during a job."""

    def encode(self) -> dict[str, Any]:
        return {"type": type(self).__name__, "fields": vars(self)}

    @staticmethod
    def decode(encoded: dict[str, Any]) -> "Event":
        types = {cls.__name__: cls for cls in Event.__subclasses__()}
        return types[encoded["type"]](**encoded["fields"])


@dataclass(frozen=True)
class Greeting(Event):
    """Shows a newly connected notebook that this rank's events reach it."""


@dataclass(frozen=True)
class Output(Event):
    """`items` are `[kind, text]`: a whole line of `stdout` or `stderr`, or a Jupyter display
    message's type with its content as JSON. `unfinished` is the line being written."""

    items: list[list[str]]
    unfinished: str = ""


# In one `Progress`. Any more are left out.
MOST_METRICS = 24


@dataclass(frozen=True)
class Progress(Event):
    """Where a rank stands in its `task`-th fit, evaluate, predict or loop of the job."""

    task: int
    title: str
    epoch: int
    epochs: int
    step: int
    steps: int | None
    # Both since the task began.
    total_steps: int
    seconds: float
    samples_per_second: float | None
    step_seconds: float | None
    # The part of a step that is spent waiting for other ranks.
    waiting: float
    # As text, since JSON has no NaN.
    metrics: dict[str, str]
    ends_epoch: bool
    done: bool
    # How many rows an epoch has, and where they come from.
    data: str = ""
    # The part of a step that is spent waiting for its batch. None where that cannot be seen.
    input: float | None = None


@dataclass(frozen=True)
class WaitingFor(Event):
    """The slow ranks that others wait for; none when the wait is over."""

    ranks: list[int]


@dataclass(frozen=True)
class NotFinite(Event):
    """The first step of a task at which this rank's loss is NaN or infinite."""

    task: int
    epoch: int
    step: int
    value: str
    # What is known of the step's rows.
    detail: str


@dataclass(frozen=True)
class Asking(Event):
    """The rank waits for an `Answer` with this `serial`. It says so again every few seconds."""

    kind: Literal["input", "password", "pdb", "optuna"]
    # For pdb, the line at which it stands. For Optuna, the call.
    prompt: str
    # What pdb has printed since its last question, and the function that it is in.
    output: str = ""
    place: str = ""
    serial: int = 0


@dataclass(frozen=True)
class TrialEnded(Event):
    """What a trial's first rank says of it, before `Finished`."""

    # Of its last fit or loop, by epoch. The numbers are text, since JSON has no NaN.
    history: dict[str, list[str]]
    # Its result or last value, in a few words.
    value: str
    is_pruned: bool
    # Those that its models and callbacks have written.
    files: list[str]


@dataclass(frozen=True)
class Failed(Event):
    """The rank's code raised. A `follow_on` error only echoes its release from a collective."""

    report: str
    follow_on: bool
    undefined_name: str | None = None
    # Whether it is a UsageError alone, with no line of the user's code.
    is_bare_usage_error: bool = False


@dataclass(frozen=True)
class Stalled(Event):
    """No rank can go on. `place` is where this one waits, or None if it has finished."""

    place: str | None
    # What the framework's users do about data that gives the ranks different numbers of steps.
    remedy: str = "For uneven data, use hvdnb.fit."


class FittedModel(NamedTuple):
    """A rank's copy of a model that the job has trained, for the drift guard."""

    name: str
    digest: str
    cause_if_different: str
    remark_if_equal: str = ""


@dataclass(frozen=True)
class Finished(Event):
    """The job is over on all ranks. `parts` are the sizes of the result's buffers."""

    interrupted: bool = False
    parts: list[int] = field(default_factory=list)
    fitted: list[FittedModel] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.fitted[:] = [FittedModel(*each) for each in self.fitted]  # JSON has made them lists.
