"""Lets every rank know what the others hold, since a dead rank can no longer be asked.

After each job the ranks swap the digests of the variables that it may have changed.
"""

import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from hvdnb.protocol.rescue import Counted
from hvdnb.worker.rescue.digests import Survey
from hvdnb.worker.rescue.framework_objects import FrameworkObjects

# For one variable, apart from its arrays and models.
_SECONDS = 0.5
_PLAIN = (type(None), int, float, complex, str, bytes, range, slice, PurePath, np.generic)
_MOST_ITEMS, _MOST_BYTES = 32, 512

Gather = Callable[[Any], list[Any]]


@dataclass(frozen=True)
class _Seen:
    identity: int
    names: set[str]
    links: set[object]
    is_too_slow: bool


class Census:
    """`variables` gives those that the user has defined."""

    def __init__(
        self,
        variables: Callable[[], Mapping[str, Any]],
        objects: FrameworkObjects,
        rank: int,
        size: int,
    ) -> None:
        self._variables, self._objects, self._rank = variables, objects, rank
        self._seen: dict[str, _Seen] = {}
        self._named: set[str] = set()
        self._is_jobs_first = True
        # What trials have changed since the last census.
        self._changed_alone: set[str] = set()
        # By rank.
        self.tables: list[dict[str, Counted]] = [{} for _ in range(size)]

    def begin_job(self, source: str = "") -> None:
        self._named, self._is_jobs_first = set(re.findall(r"\w+", source)), True

    def expect_changes(self, names: Iterable[str]) -> None:
        self._named.update(names)

    def expect_call(self, function: Any) -> None:
        self._named |= Survey(function, self._objects, _SECONDS).names

    def take_before_training(self, gather: Gather) -> None:
        """For what the cell has made so far. A cell with many fits pays for that only once."""
        self._take(gather, self._named if self._is_jobs_first else set())
        self._is_jobs_first = False

    def take_after_job(self, gather: Gather) -> None:
        self._take(gather, self._named | self._changed_alone)
        self._named, self._changed_alone = set(), set()

    def newly_changed_alone(self) -> set[str]:
        """After a trial, when the other ranks cannot be told. Each name comes once."""
        variables, own = self._variables(), self.tables[self._rank]
        suspects = self._may_have_changed(variables, self._named) & own.keys()
        changed = {
            name
            for name in suspects - self._changed_alone
            if own[name].digest
            and self._count(variables[name], self._seen.get(name))[0].digest != own[name].digest
        }
        self._changed_alone |= changed
        return changed

    def unequal_in_use(self) -> set[str]:
        """Of the variables that the job names, those that are known to differ between ranks."""
        digests = {
            name: [table[name].digest for table in self.tables if name in table]
            for name in self._named & self._variables().keys()
        }
        return {n for n, each in digests.items() if all(each) and each[1:] != each[:-1]}

    def in_use(self) -> list[str]:
        """The variables that a job which is not over may have changed, on any rank."""
        return sorted(self._may_have_changed(self._variables(), self._named | self._changed_alone))

    def _take(self, gather: Gather, named: set[str]) -> None:
        variables = self._variables()
        news: dict[str, Counted | None] = dict.fromkeys(self._seen.keys() - variables.keys())
        seen = {name: each for name, each in self._seen.items() if name in variables}
        for name in self._may_have_changed(variables, named):
            news[name], seen[name] = self._count(variables[name], seen.get(name))
        own = self.tables[self._rank]
        news = {name: counted for name, counted in news.items() if counted != own.get(name)}
        for table, changes in zip(self.tables, gather(news), strict=True):
            for name, counted in changes.items():
                if counted is None:
                    table.pop(name, None)
                else:
                    table[name] = counted
        self._seen = seen

    def _may_have_changed(self, variables: Mapping[str, Any], named: set[str]) -> set[str]:
        """Those that are named or bound anew, and all that their code or objects lead to."""
        seen = {name: self._seen[name] for name in variables.keys() & self._seen.keys()}
        rebound = {n for n, v in variables.items() if n not in seen or seen[n].identity != id(v)}
        found: set[str] = set()
        fresh = (named & variables.keys()) | rebound
        while fresh:
            found |= fresh
            known = [seen[name] for name in fresh & seen.keys()]
            names = {name for each in known for name in each.names}
            links = {link for each in known for link in each.links}
            fresh = {n for n, each in seen.items() if n in names or each.links & links} - found
        return found

    def _count(self, value: Any, earlier: _Seen | None) -> tuple[Counted, _Seen]:
        if earlier and earlier.is_too_slow and earlier.identity == id(value):
            return Counted(None), earlier
        survey = Survey(value, self._objects, _SECONDS)
        self._named |= survey.names  # A function that this very job has defined may have run.
        seen = _Seen(id(value), survey.names, survey.links, survey.is_too_slow)
        return Counted(survey.digest, _pickle_if_small(value)), seen


def _pickle_if_small(value: Any) -> bytes | None:
    items = value if type(value) in (tuple, list) else [value]
    if len(items) > _MOST_ITEMS or not all(isinstance(item, _PLAIN) for item in items):
        return None
    if any(isinstance(item, str | bytes) and len(item) > _MOST_BYTES for item in items):
        return None
    with suppress(Exception):  # A cell's own subclass would need its code.
        if b"__main__" not in (packed := pickle.dumps(value)) and len(packed) <= _MOST_BYTES:
            return packed
    return None
