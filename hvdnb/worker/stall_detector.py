"""Decides, from all ranks' reports, when a job is over, stuck or to be broken off.

Every rank feeds its detector the same states, clock included, so all reach the same decision in
the same round. That is what lets them abort their framework's collectives together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

# Time for training to reach the end of its step, where an interrupt leaves everything equal.
STEP_SECONDS = 1.5
# Time for the other ranks to raise the same error, so that it is shown once for all.
GRACE_SECONDS = 0.7
STALL_SECONDS = 3.0
# A rank that may be waiting may as well be reading slow input.
UNSURE_STALL_SECONDS = 60.0
_NOTICE_SECONDS = 2.0
_SIGNAL_AGAIN_SECONDS = 2.0
_RELEASE_AGAIN_SECONDS = 0.25


class Phase(IntEnum):
    """Where a rank is in its job."""

    RUNNING = 0
    MAYBE_WAITING = 1
    WAITING = 2
    ADDING_PROCESS_SETS = 3
    DONE = 4
    FAILED = 5


class RankState(NamedTuple):
    """What a rank tells the others in each round. All are whole numbers, as MPI sends them."""

    phase: int
    clock_ms: int = 0
    # Changes whenever one of the rank's collectives starts or ends.
    progress: int = 0
    # A graph may go on computing while one of its collectives waits.
    computing: int = 0
    training: int = 0
    interrupts: int = 0
    agreements: int = 0
    # How many steps of hvdnb.progress loops the rank has come to.
    loop_steps: int = 0
    # Whether the rank has ended the job with only a part of an optimizer's state.
    is_split: int = 0
    # The counts of its `ByteCollectives`.
    byte_agreements: int = 0
    transfers: int = 0
    # Whether it takes part in writing a checkpoint.
    saving: int = 0


@dataclass
class Decision:
    """What every supervisor does in this round."""

    over: bool = False
    stalled: bool = False
    # Make every pending and later collective raise.
    release: bool = False
    signal: bool = False
    add_process_sets: bool = False
    waited_for: tuple[int, ...] = ()
    # The last step of such loops that every rank takes before it stops.
    last_loop_step: int | None = None


class StallDetector:
    """Follows one job. It has no clock or input but the states that it is given."""

    def __init__(self, step_seconds: float = STEP_SECONDS) -> None:
        self._step_seconds = step_seconds
        self.interrupted_at: float | None = None
        self._released_at: float | None = None
        self._signal_at = float("inf")
        self._scene: list[tuple[int, int]] = []
        self._scene_since = 0.0
        self._computed_at = self._saved_at = 0.0

    def decide(self, reports: Sequence[RankState]) -> Decision:
        now = reports[0].clock_ms / 1000
        phases = {report.phase for report in reports}
        if self.interrupted_at is None and any(report.interrupts for report in reports):
            self.interrupted_at = now
        if phases <= {Phase.DONE, Phase.FAILED}:
            return Decision(over=True)
        if self._released_at is None:
            decision = self._while_running(reports, phases, now)
        else:
            # A tensor queued during the shutdown is stranded until another init and shutdown.
            stranded = bool(phases & {Phase.WAITING, Phase.MAYBE_WAITING})
            decision = Decision(
                release=stranded and now >= self._released_at + _RELEASE_AGAIN_SECONDS
            )
        if decision.release:
            self._released_at = now
        if now >= self._signal_at:
            decision.signal = True
            self._signal_at = now + _SIGNAL_AGAIN_SECONDS
        return decision

    def _while_running(
        self, reports: Sequence[RankState], phases: set[int], now: float
    ) -> Decision:
        if Phase.FAILED in phases:
            self._signal_at = now + GRACE_SECONDS
            return Decision(release=True)
        if self.interrupted_at is not None:
            insists = any(report.interrupts > 1 for report in reports)
            training = any(report.training for report in reports)
            if saving := any(report.saving for report in reports):
                self._saved_at = now
            due_at = max(self.interrupted_at, self._saved_at) + self._step_seconds
            if (training or saving) and not insists and now < due_at:
                # A rank that has heard of the interrupt goes no further until this is settled.
                all_heard = all(report.interrupts for report in reports)
                furthest = max(report.loop_steps for report in reports)
                return Decision(last_loop_step=furthest if all_heard else None)
            self._signal_at = now
            return Decision(release=True)
        if phases == {Phase.ADDING_PROCESS_SETS}:
            return Decision(add_process_sets=True)

        scene = [(report.phase, report.progress) for report in reports]
        if scene != self._scene:
            self._scene, self._scene_since = scene, now
        if any(report.computing for report in reports):
            self._computed_at = now
        if Phase.RUNNING in phases:
            waiting = phases - {Phase.RUNNING, Phase.DONE}
            slow = [rank for rank, report in enumerate(reports) if report.phase == Phase.RUNNING]
            noticed = waiting and now >= self._scene_since + _NOTICE_SECONDS
            return Decision(waited_for=tuple(slow) if noticed else ())
        if now < self._stalled_at(phases):
            return Decision()
        self._signal_at = now + GRACE_SECONDS
        return Decision(stalled=True, release=True)

    def _stalled_at(self, phases: set[int]) -> float:
        if Phase.DONE in phases:
            return self._scene_since + STALL_SECONDS
        patience = UNSURE_STALL_SECONDS if Phase.MAYBE_WAITING in phases else STALL_SECONDS
        return max(self._scene_since, self._computed_at) + patience
