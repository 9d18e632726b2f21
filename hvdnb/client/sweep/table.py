"""A sweep's trials in words."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from hvdnb.client.sweep.trial import Trial
from hvdnb.config.values import count_of, format_duration
from hvdnb.journal.wording import telling_first

_MOST_METRICS = 4
_LONGEST_PARAM = 40


def as_text(param: Any) -> str:
    text = f"{param:.6g}" if isinstance(param, float) else getattr(param, "__name__", param)
    return " ".join(str(text).split())[:_LONGEST_PARAM]


def count_trials(trials: Sequence[Trial]) -> str:
    counts = Counter(trial.status for trial in trials)
    return f"{count_of(len(trials), 'trial')}: {', '.join(f'{n} {s}' for s, n in counts.items())}"


def failure_of_all(trials: Sequence[Trial]) -> str:
    """Empty unless every trial has failed."""
    if not trials or any(trial.status != "failed" for trial in trials):
        return ""
    return f"Every trial has failed. Trial {trials[0].number}: {trials[0].outcome}"


def trial_table(trials: Sequence[Trial]) -> list[list[str]]:
    """With a header."""
    params = list(dict.fromkeys(name for trial in trials for name in trial.params))
    values = [task.lead.metrics if (task := trial.task) else {} for trial in trials]
    metrics = telling_first(name for each in values for name in each)[:_MOST_METRICS]
    rows = [["trial", *params, "status", *metrics, "took", "result"]]
    for trial, own in zip(trials, values, strict=True):
        rows.append(
            [
                str(trial.number),
                *(as_text(trial.params.get(name, "")) for name in params),
                _status(trial),
                *(own.get(name, "") for name in metrics),
                format_duration(trial.seconds) if trial.seconds else "",
                trial.outcome,
            ]
        )
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]


def _status(trial: Trial) -> str:
    task = trial.task
    if trial.status == "running" and task and task.fraction is not None:
        return f"running, {task.fraction:.0%}"
    return trial.status
