"""The stored form of one cell. A field with a default can be added within a format."""

import socket
import time
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hvdnb.system.processes import ProcessId

FORMAT = 1
# A running cell is saved at least this often, for hosts that cannot see its writers.
HEARTBEAT_SECONDS = 60.0
# Generous, since the hosts' clocks may differ.
_SILENT_SECONDS = 10 * HEARTBEAT_SECONDS

# "lost" means that the workers ended, and "unknown" that nobody saw the cell's end.
Status = Literal["running", "finished", "failed", "stopped", "lost", "unknown"]
LARGEST_VALUE = 1e300
# The bounds keep a damaged number from reaching a calendar or a chart.
_Seconds = Annotated[float, Meta(ge=0, le=1e11)]
_Position = Annotated[float, Meta(ge=0, le=1e18)]
_Value = Annotated[float, Meta(ge=-LARGEST_VALUE, le=LARGEST_VALUE)]
_Points = Annotated[list[tuple[_Position, _Value]], Meta(min_length=1)]


class Line(Struct, tag="line", frozen=True):
    """A printed line. `label` names its ranks, unless all of them printed it."""

    stream: Literal["stdout", "stderr"]
    label: str
    text: str


class Display(Struct, tag="display", frozen=True):
    """A figure, a table or a cell's last value, as Jupyter's bundle of media types."""

    label: str
    data: dict[str, Any]
    metadata: dict[str, Any]


class TaskResult(Struct, frozen=True):
    """Where a fit, evaluate, predict or loop has got to."""

    title: str
    # Its position, metrics and speed, in words.
    summary: str
    # The latest values. None stands for one that is not finite, which JSON cannot hold.
    metrics: dict[str, float | None]
    axis: Literal["epoch", "step"]
    curves: dict[str, _Points]


TrialStatus = Literal["waiting", "running", "finished", "pruned", "failed", "stopped"]


class TrialResult(Struct, frozen=True):
    """One trial of a sweep, with its last fit or loop."""

    number: int
    # As they print.
    params: dict[str, str]
    status: TrialStatus
    # Its result or last value, in a few words, or else the last line of its error.
    outcome: str
    metrics: dict[str, float | None]
    axis: Literal["epoch", "step"]
    curves: dict[str, _Points]


class Run(Struct, frozen=True, kw_only=True):
    """One `%%hvd` cell, and what came of it."""

    format: int = FORMAT
    # The file's name, and 0 until it has one.
    id: int = 0
    folder: str
    notebook: str | None
    source: str
    cluster: str
    # The start options that were given, by their names in Python.
    options: dict[str, Any]
    # Those that ran the cell.
    ranks: list[int]
    started: _Seconds
    # Up to the end, or to the last save.
    seconds: _Seconds = 0.0
    status: Status = "running"
    error: str = ""
    output: list[Line | Display] = []
    tasks: list[TaskResult] = []
    trials: list[TrialResult] = []
    per_trial: int = 1
    # The numbers among the values that -i has sent, as they print.
    inputs: dict[str, str] = {}
    # While it runs: the processes, on `host`, of which one will write its end.
    host: str
    writers: list[ProcessId]

    @property
    def is_watched(self) -> bool:
        if self.host == socket.gethostname():
            return any(writer.is_alive() for writer in self.writers)
        return bool(self.writers) and time.time() < self.started + self.seconds + _SILENT_SECONDS

    @property
    def curved_tasks(self) -> list[TaskResult]:
        return [task for task in self.tasks if task.curves]

    @property
    def metrics(self) -> dict[str, float | None]:
        """Of its last fit or loop, or else of its last evaluation."""
        tasks = self.curved_tasks or [task for task in self.tasks if task.metrics]
        return tasks[-1].metrics if tasks else {}
