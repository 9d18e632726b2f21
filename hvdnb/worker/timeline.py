"""Records when a rank waits for input or its peers and when it communicates, for `--timeline`.

Horovod's own timeline covers one rank, ends at a re-init, and has a writer that spins on a core.
"""

import time
from collections.abc import Sequence

import numpy as np

from hvdnb.protocol.requests import Timeline
from hvdnb.worker.agreement import Agreement
from hvdnb.worker.backend import Activity

# From all ranks together. Perfetto stays quick, and the totals are not limited.
_MOST_SPANS = 1_000_000
_WAITING, _INPUT = -1, -2
# By Horovod's numbers.
_COLLECTIVES = "allreduce allgather broadcast join adasum alltoall barrier reducescatter error"


class Recording:
    """Of one rank, from now until `finish`."""

    def __init__(self, activity: Activity, agreements: Sequence[Agreement], ranks: int) -> None:
        self._activity, self._agreements = activity, agreements
        self._room = _MOST_SPANS // ranks // 2
        self._native = np.empty((self._room, 3), np.int64)
        self._own: list[tuple[int, int, int]] = []
        self._phases: list[tuple[str, int, int]] = []
        self._began = time.monotonic_ns()
        self._input_seconds = 0.0
        self._before = self._totals()
        activity.record_spans(self._native)
        for agreement in agreements:
            agreement.on_wait = self._add_wait

    def add_phase(self, name: str, began: int) -> None:
        if len(self._phases) < self._room:
            self._phases.append((name, began - self._began, time.monotonic_ns() - self._began))

    def add_input(self, began: int, ended: int) -> None:
        self._input_seconds += (ended - began) / 1e9
        if len(self._own) < self._room:
            self._own.append((_INPUT, began, ended))

    def finish(self, code_ended: int) -> Timeline:
        """From `code_ended` on, the rank has waited for the others to end the cell.

        Times count from the cell's start, which the ranks pass together, as clocks differ by host.
        """
        for agreement in self._agreements:
            agreement.on_wait = None
        native = self._native[: self._activity.record_spans(None)].tolist()
        ended = time.monotonic_ns()
        waited, communicated = np.subtract(self._totals(), self._before).tolist()
        full = [spans[-1][2] for spans in (native, self._own) if len(spans) == self._room]
        until = min(full, default=ended)
        names = dict(enumerate(_COLLECTIVES.split())) | {_WAITING: "waiting", _INPUT: "input"}
        spans = sorted([*map(tuple, native), *self._own, (_WAITING, code_ended, ended)], key=_start)
        return Timeline(
            seconds=(ended - self._began) / 1e9,
            waiting=waited + (ended - code_ended) / 1e9,
            communicating=communicated,
            input=self._input_seconds,
            spans=[
                (names[activity], began - self._began, end - self._began)
                for activity, began, end in spans
                if end <= until
            ],
            phases=self._phases,
            is_cut_short=bool(full),
            sees_collectives=self._activity.is_complete,
        )

    def _totals(self) -> tuple[float, float]:
        waited = self._activity.waited_seconds() + sum(a.waited_seconds for a in self._agreements)
        return waited, self._activity.communicated_seconds()

    def _add_wait(self, began: int, ended: int) -> None:
        if len(self._own) < self._room:
            self._own.append((_WAITING, began, ended))


def _start(span: tuple[int, ...]) -> int:
    return span[1]
