"""What training code can ask of the worker that it runs in."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import UsageError
from hvdnb.protocol.events import Event, FittedModel
from hvdnb.worker.rescue.scattered import Scattered

if TYPE_CHECKING:
    from hvdnb.worker.backend import Backend
    from hvdnb.worker.rescue.census import Census
    from hvdnb.worker.supervisor import Supervisor
    from hvdnb.worker.timeline import Recording


class SplitState(Protocol):
    """A sharded optimizer's state, which `join` makes whole on all ranks."""

    is_split: bool

    def join(self) -> None: ...

    def start_afresh(self) -> str:
        """Without the other ranks. Returns a sentence on what is lost."""
        ...


@dataclass
class SweepTrial:
    """The trial that a rank is in."""

    number: int
    # The name of its folder among the checkpoints.
    folder: str
    # The metrics of its last fit or loop, by epoch.
    epochs: dict[int, dict[str, float]] = field(default_factory=dict)
    # What its models and callbacks have written.
    files: set[str] = field(default_factory=set)


@dataclass
class Worker:
    """This rank, and what the current job has left with it.

    In a sweep, `rank`, `size` and `supervisor` are those of the trial's group.
    """

    rank: int
    size: int
    spec: ClusterSpec
    backend: "Backend"
    supervisor: "Supervisor"
    publish: Callable[[Event], None]
    # Private to this cluster, and shared by the ranks of this host.
    folder: Path
    # Whether every rank has one.
    has_gpus: bool = False
    # Whether a network or a GPU can send gradients while the backward pass goes on.
    sends_while_computing: bool = False
    # Sends what has been printed, without waiting for the next turn.
    send_output: Callable[[], None] = lambda: None
    trial: SweepTrial | None = None
    # Counts the jobs other than trials, alike on all ranks.
    jobs: int = 0
    # Of the current job: how many progress tasks it began, and what it trained.
    tasks: int = 0
    fitted: list[FittedModel] = field(default_factory=list)
    # The reporters of hvdnb.progress, by where it was called.
    loops: dict[tuple, Any] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)
    recording: "Recording | None" = None
    # What to do once the current job has ended on all ranks, by a name for it.
    afterwards: dict[str, Callable[[], None]] = field(default_factory=dict)
    after_next_job: dict[str, Callable[[], None]] = field(default_factory=dict)
    # For how long, in all, steps have waited for their batch.
    input_seconds: float = 0.0
    split_state: SplitState | None = None
    # None where nothing is rescued.
    census: "Census | None" = None
    scattered: Scattered = field(default_factory=Scattered)
    # While a step runs: puts back what it has changed so far.
    take_back_step: Callable[[], None] | None = None
    # The names that a recovery could not bring back to this rank, with the reasons.
    lost: dict[str, str] = field(default_factory=dict)
    # Those that cells have imported, such as `matplotlib.pyplot`.
    dotted_names: set[str] = field(default_factory=set)

    def waited_for_input(self, began: int, ended: int) -> None:
        """In nanoseconds."""
        self.input_seconds += (ended - began) / 1e9
        if self.recording:
            self.recording.add_input(began, ended)

    def explain_lost(self, name: str) -> str:
        reason = self.lost.get(name)
        return f"{name} was lost when the workers were replaced: {reason}." if reason else ""

    def reset(self) -> None:
        self.tasks, self.fitted, self.loops, self.notes = 0, [], {}, set()
        self.take_back_step = None
        self.afterwards |= self.after_next_job
        self.after_next_job = {}
        if not self.trial:
            self.jobs += 1

    def finish(self, failed: bool) -> None:
        """Returns once all ranks have ended the job."""
        job, state = self.supervisor.job, self.split_state
        job.is_split = bool(state and state.is_split)
        self.supervisor.end(failed)
        if job.is_split and state:
            self.supervisor.run_after_job(state.join)
        else:
            self.split_state = None
        while self.afterwards:
            self.afterwards.popitem()[1]()


_worker: Worker | None = None


def set_worker(worker: Worker) -> None:
    global _worker
    _worker = worker


def worker() -> Worker:
    if _worker is None:
        raise UsageError(
            "This runs on the workers. Put %%hvd on the first line of the cell, "
            "or call it through Cluster.run."
        )
    return _worker


def framework() -> str | None:
    """None outside a worker."""
    return _worker.spec.framework if _worker else None


def require_framework(name: str) -> None:
    if framework() == "none":
        raise UsageError(f"{name} needs TensorFlow. Start the workers without --framework none.")
    if framework() == "torch":
        raise UsageError(
            f"{name} is for Keras. With --framework torch, write the loop yourself, with "
            "DistributedDataParallel, hvdnb.shard(loader) and hvdnb.progress."
        )


def note(text: str) -> None:
    """Tells the user something, once per cell."""
    if text not in worker().notes:
        worker().notes.add(text)
        print(f"hvdnb: {text}", file=sys.stderr)


@contextmanager
def saving() -> Iterator[None]:
    """Inside the block, a first interrupt waits however long that takes."""
    job = worker().supervisor.job
    previous, job.is_saving = job.is_saving, True
    try:
        yield
    finally:
        job.is_saving = previous


@contextmanager
def training(saves: bool = False) -> Iterator[None]:
    """Inside the block, an interrupt waits for the next agreement: longer, if that saves."""
    job = worker().supervisor.job
    previous = job.training, job.saves_at_interrupt
    job.training, job.saves_at_interrupt = True, saves
    try:
        yield
    finally:
        (job.training, job.saves_at_interrupt), job.activity = previous, ""
