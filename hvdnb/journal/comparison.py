"""Past cells and trials side by side: their final metrics, and what differed between them."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from hvdnb.errors import UsageError
from hvdnb.journal.run import Run, TrialResult
from hvdnb.journal.store import Journal

_LAST_CELLS = 5
_MOST_READ = 200
_MOST_CHANGED_LINES = 12


@dataclass(frozen=True)
class Entry:
    """A cell, or one trial of a sweep."""

    run: Run
    trial: TrialResult | None = None

    @property
    def id(self) -> str:
        return f"{self.run.id}.{self.trial.number}" if self.trial else str(self.run.id)

    @property
    def status(self) -> str:
        status = (self.trial or self.run).status
        return self.run.status if status == "running" else status

    @property
    def metrics(self) -> Mapping[str, float | None]:
        return (self.trial or self.run).metrics

    @property
    def curves(self) -> tuple[str, Mapping[str, list[tuple[float, float]]]]:
        """With the name of their x axis."""
        last = self.trial or next(reversed(self.run.curved_tasks), None)
        return (last.axis, last.curves) if last else ("step", {})

    @property
    def settings(self) -> dict[str, str]:
        options = {f"--{name.replace('_', '-')}": str(v) for name, v in self.run.options.items()}
        options.pop("--workers", None)
        own = self.trial.params if self.trial else {}
        workers = self.run.per_trial if self.trial else len(self.run.ranks)
        return {**self.run.inputs, **own, "workers": str(workers), **options}


def choose(journal: Journal, ids: Sequence[str]) -> list[Entry]:
    """Without ids: the last sweep, or else the last few cells that have curves."""
    if ids:
        entries = {entry.id: entry for id in ids for entry in _find(journal, id)}
        return list(entries.values())
    runs = [r for r in islice(journal.latest_first([]), _MOST_READ) if r.trials or r.curved_tasks]
    if not runs:
        raise UsageError(
            "No cell in this folder has curves yet. They come from a fit, or from hvdnb.progress."
        )
    if runs[0].trials:
        return entries_of(runs[0])
    return [Entry(run) for run in runs if not run.trials][:_LAST_CELLS][::-1]


def differing_settings(entries: Sequence[Entry]) -> list[str]:
    settings = [entry.settings for entry in entries]
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if len({each.get(name) for each in settings}) > 1]


def source_changes(entries: Sequence[Entry]) -> list[str]:
    """Lines that say how each cell's source differs from the first one's."""
    first, *others = {entry.run.id: entry.run for entry in entries}.values()
    lines = []
    for run in others:
        difference = difflib.unified_diff(first.source.splitlines(), run.source.splitlines(), n=0)
        changed = [f"  {d[0]} {d[1:]}" for d in islice(difference, 2, None) if d[0] in "+-"]
        if more := changed[_MOST_CHANGED_LINES:]:
            changed[_MOST_CHANGED_LINES:] = [f"  and {len(more)} more lines"]
        heading = f"Cell {run.id} against cell {first.id}:"
        lines += [heading, *changed] if changed else [f"{heading} the same source."]
    return lines


def find_cell(journal: Journal, id: int) -> Run:
    if id in journal.ids() and (run := journal.read(id)):
        return run
    raise UsageError(f"This folder's journal has no cell {id}. `%hvd history` lists the ids.")


def _find(journal: Journal, id: str) -> list[Entry]:
    if not (match := re.fullmatch(r"([0-9]{1,18})(?:\.([0-9]{1,18}))?", id)):
        raise UsageError(
            f"{id!r} is not an id. Give a number from `%hvd history`, or 12.3 for its trial 3."
        )
    cell = int(match[1])
    run = find_cell(journal, cell)
    if match[2] is None:
        return entries_of(run)
    for trial in run.trials:
        if trial.number == int(match[2]):
            return [Entry(run, trial)]
    raise UsageError(
        f"Cell {cell} has no trial {match[2]}. `%hvd compare {cell}` lists what it has."
    )


def entries_of(run: Run) -> list[Entry]:
    return [Entry(run, trial) for trial in run.trials] or [Entry(run)]
