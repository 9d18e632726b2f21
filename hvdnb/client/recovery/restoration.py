"""Carries out a plan on new workers."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from hvdnb import serialization
from hvdnb.client import scattering
from hvdnb.client.recovery.plan import Plan
from hvdnb.client.recovery.sent_values import SentValues
from hvdnb.client.recovery.store import Contents, Store
from hvdnb.errors import UsageError
from hvdnb.protocol.rescue import Part

_MODULE = "hvdnb.worker.rescue.restoring"
# A larger group travels alone, so that deleting it frees its memory, and a host's ranks share it.
_LARGEST_BATCHED = 4 * 1024**2

Group = tuple[Part, ...]
# Calls the workers' function of that name on all ranks, with one tuple of arguments for all of
# them or a tuple for each. Returns the results by rank.
CallOnEach = Callable[[str, Sequence[tuple]], list[Any]]


class Restoration:
    """Adds what fails to the plan's lost names."""

    def __init__(
        self, store: Store, contents: Contents, plan: Plan, sent: SentValues, call: CallOnEach
    ) -> None:
        self._store, self._contents, self._plan = store, contents, plan
        self._sent, self._call = sent, call

    def run(self) -> None:
        plan = self._plan
        self._apply_settings()
        self._define_groups()
        self._define_values()
        self._call(f"{_MODULE}:conclude", [(plan.sources, plan.lists, plan.scattered)])
        earlier = [self._contents.ranks[rank].lost for rank in plan.settings]
        lost = [then | own.lost for then, own in zip(earlier, plan.ranks, strict=True)]
        self._call(f"{_MODULE}:remember_lost", [(lost,)])

    def _buffers(self, group: Sequence[Part]) -> list[pickle.PickleBuffer]:
        return [pickle.PickleBuffer(self._store.read(part)) for part in group]

    def _apply_settings(self) -> None:
        sources = [self._contents.ranks[rank] for rank in self._plan.settings]
        groups = [[] if s.settings is None else s.groups[s.settings] for s in sources]
        self._call(f"{_MODULE}:apply_settings", [(self._buffers(group),) for group in groups])

    def _define_groups(self) -> None:
        wanted = [self._groups_of(rank) for rank in range(len(self._plan.ranks))]
        small = [[each for each in own if _size(each[0]) <= _LARGEST_BATCHED] for own in wanted]
        large = [[each for each in own if _size(each[0]) > _LARGEST_BATCHED] for own in wanted]
        self._define(small, copies=True)
        for common in [each for each in large[0] if all(each in own for own in large)]:
            self._define([[common]], copies=False)
            for own in large:
                own.remove(common)
        for turn in range(max(map(len, large))):
            self._define([own[turn : turn + 1] for own in large], copies=False)

    def _groups_of(self, rank: int) -> list[tuple[Group, dict[str, str]]]:
        """Each with its wanted names, old to new."""
        names: dict[tuple[int, int], dict[str, str]] = {}
        for new, (source, old) in self._plan.ranks[rank].taken.items():
            group = self._contents.ranks[source].variables[old].group
            assert group is not None
            names.setdefault((source, group), {})[old] = new
        ranks = self._contents.ranks
        return [(tuple(ranks[r].groups[group]), own) for (r, group), own in names.items()]

    def _define(self, by_rank: list[list[tuple[Group, dict[str, str]]]], copies: bool) -> None:
        arguments = [
            ([(names, self._buffers(group)) for group, names in own], copies) for own in by_rank
        ]
        self._note_failures(self._call(f"{_MODULE}:define", arguments))

    def _define_values(self) -> None:
        size = len(self._plan.ranks)
        for name in list(self._plan.reshared):
            try:
                parts = scattering.split({name: self._join(name)}, size)
            except UsageError as error:
                self._note_failures([{name: str(error).partition(". ")[0]}] * size)
                self._plan.reshared.remove(name)
            else:
                self._call(f"{_MODULE}:define_values", [(part, {}) for part in parts])
        arguments = []
        for rank, own in enumerate(self._plan.ranks):
            values = {name: pickle.loads(packed) for name, packed in own.small.items()}
            values |= {name: self._sent.for_rank(name, rank, size) for name in own.resent}
            arguments.append((values, own.resent))
        self._note_failures(self._call(f"{_MODULE}:define_values", arguments))

    def _join(self, name: str) -> Any:
        parts = []
        for rank in range(self._contents.size):
            if not (saved := self._contents.ranks.get(rank)):
                parts.append(self._sent.for_rank(name, rank, self._contents.size))
                continue
            group = saved.variables[name].group
            assert group is not None
            buffers = [self._store.read(part) for part in saved.groups[group]]
            parts.append(serialization.unpack(buffers)[name])
        return scattering.join(name, parts)

    def _note_failures(self, by_rank: list[dict[str, str]]) -> None:
        for own, failures in zip(self._plan.ranks, by_rank, strict=True):
            own.lost |= failures


def _size(group: Group) -> int:
    return sum(part.size for part in group)
