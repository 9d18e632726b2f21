"""One trial, as the notebook follows it and as the user gets it."""

import re
from dataclasses import dataclass, field
from typing import Any

from hvdnb.client.job_report import JobReport
from hvdnb.client.tasks import Task
from hvdnb.journal.run import TrialStatus

_LONGEST_OUTCOME = 120


class TrialRecord(dict[str, Any]):
    """A dict, so that `pandas.DataFrame` takes a list of them. Its keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"A trial has no {name}. It has {', '.join(self)}.")
        return self[name]


@dataclass(eq=False)
class Trial:
    """The job's thread changes it, and views read it."""

    number: int
    params: dict[str, Any]
    # The name of its folder among the checkpoints.
    folder: str
    status: TrialStatus = "waiting"
    report: JobReport = field(default_factory=lambda: JobReport([]))
    seconds: float = 0.0
    error: str | None = None
    # Its result or last value, in a few words.
    value: str = ""
    history: dict[str, list[float]] = field(default_factory=dict)
    result: Any = None
    # The result as it has arrived, until it is rebuilt.
    parts: list[bytearray] = field(default_factory=list)

    @property
    def task(self) -> Task | None:
        """Its last fit or loop, or else its last evaluation."""
        tasks = list(self.report.tasks.values())
        telling = [task for task in tasks if task.curves] or tasks
        return telling[-1] if telling else None

    @property
    def outcome(self) -> str:
        text = self.error or self.value
        raised = re.findall(r"(?m)^ *([\w.]*(?:Error|Exception)\b.*)", self.error or "")
        return (raised[-1] if raised else text.partition("\n")[0])[:_LONGEST_OUTCOME]

    def as_record(self) -> TrialRecord:
        status = "stopped" if self.status in ("waiting", "running") else self.status
        error = self.error or ("The sweep was stopped first." if status == "stopped" else None)
        return TrialRecord(
            number=self.number,
            params=self.params,
            status=status,
            result=self.result,
            error=error,
            history=self.history,
            seconds=self.seconds,
        )
