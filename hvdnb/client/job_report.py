"""What the ranks have reported of one job. Views and the diagnosis read only this."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hvdnb.client.not_finite import NotFiniteLosses
from hvdnb.client.tasks import Task
from hvdnb.errors import ClusterError
from hvdnb.protocol.events import (
    Asking,
    Event,
    Failed,
    Finished,
    NotFinite,
    Progress,
    Stalled,
    WaitingFor,
)

if TYPE_CHECKING:
    from hvdnb.client.sweep.trial import Trial

_TASKS_KEPT = 12


class JobReport:
    """Folds events into one state. `ranks` are those that run the job's code."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = list(ranks)
        # The latest few, by number. Replaced, never changed, so views need no lock.
        self.tasks: dict[int, Task] = {}
        self._task_numbers: set[int] = set()
        self.losses = NotFiniteLosses(len(self.ranks))
        # Only a sweep has these. Replaced, never changed.
        self.trials: Sequence[Trial] = ()
        # Of the ranks that wait for an answer. Replaced, never changed.
        self.questions: dict[int, Asking] = {}
        self.waited_for: list[int] = []
        self.failures: dict[int, Failed] = {}
        self.stalls: dict[int, str | None] = {}
        self.stall_remedy = ""
        self.finished: dict[int, Finished] = {}
        self.interrupts = 0
        # Set if the workers died, or had to be given up.
        self.loss: ClusterError | None = None
        self.unresponsive = ""

    @property
    def was_interrupted(self) -> bool:
        """Also by someone else, such as the sidebar."""
        return bool(self.interrupts or any(end.interrupted for end in self.finished.values()))

    @property
    def tasks_left_out(self) -> int:
        return max(0, len(self._task_numbers) - len(self.tasks))

    def add(self, rank: int, event: Event) -> None:
        match event:
            case Progress():
                self._add_progress(rank, event)
            case NotFinite():
                self.losses.add(rank, event)
            case WaitingFor():
                self.waited_for = event.ranks
            case Failed():
                self.failures[rank] = event
            case Stalled():
                self.stalls[rank], self.stall_remedy = event.place, event.remedy
            case Finished():
                self.finished[rank] = event

    def _add_progress(self, rank: int, report: Progress) -> None:
        task = self.tasks.get(report.task) or Task(rank, report)
        task.add(rank, report)
        if report.task not in self.tasks:
            tasks = dict(sorted((self.tasks | {report.task: task}).items()))
            if len(tasks) > _TASKS_KEPT:
                # An outer loop is older than the tasks inside it, and curves say most.
                earlier = list(tasks)[:-1]
                del tasks[min(earlier, key=lambda n: (not tasks[n].is_done, bool(tasks[n].curves)))]
            self.tasks = tasks
            self._task_numbers.add(report.task)
