"""A thread in each worker that watches the job, also while that is blocked in native code.

During a job the supervisors swap reports in rounds, on a communicator of their own, and carry
out the stall detector's decisions. They need no notebook for it.
"""

import os
import queue
import signal
import threading
import time
import traceback
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hvdnb.config.batch_mode import SAVE_SECONDS, is_batch_job
from hvdnb.errors import UsageError
from hvdnb.protocol.events import Event, Stalled, WaitingFor
from hvdnb.system.logs import log
from hvdnb.worker import stacks
from hvdnb.worker.agreement import Agreement, Released
from hvdnb.worker.backend import Backend, Ranks
from hvdnb.worker.byte_collectives import ByteCollectives
from hvdnb.worker.stall_detector import Phase, RankState, StallDetector
from hvdnb.worker.timeline import Recording

_ROUND_SECONDS = 0.1
# For this long an interrupt waits for the end of a step, where a checkpoint can be written.
_STEP_SECONDS = 60.0


@dataclass
class _SetRequest:
    listed: list[Ranks]
    from_comms: list[Ranks]
    answer: queue.SimpleQueue[str] = field(default_factory=queue.SimpleQueue)


@dataclass
class JobState:
    """What the main thread and the supervisor tell each other about one job."""

    id: str
    phase: Phase = Phase.RUNNING
    released: bool = False
    interrupts: int = 0
    interrupted: bool = False
    # Libraries turn an interrupt into all sorts of errors, so its class is not enough.
    got_keyboard_interrupt: bool = False
    training: bool = False
    is_saving: bool = False
    saves_at_interrupt: bool = False
    interrupted_at: float = -_STEP_SECONDS
    loop_steps: int = 0
    last_loop_step: int | None = None
    # Whether this rank ended with a part of an optimizer's state. Once it is over: any rank.
    is_split: bool = False
    # What training is doing, for the report of a stall.
    activity: str = ""
    set_request: _SetRequest | None = None
    ready: threading.Event = field(default_factory=threading.Event)
    changed: threading.Event = field(default_factory=threading.Event)
    over: threading.Event = field(default_factory=threading.Event)

    @property
    def finishes_saving(self) -> bool:
        """A checkpoint is written to its end, unless the user insists or a rank has failed."""
        is_due = self.saves_at_interrupt and time.monotonic() < self.interrupted_at + _STEP_SECONDS
        return (self.is_saving or is_due) and self.interrupts < 2 and not self.released


class Supervisor:
    """Begins and ends each job with the other ranks, and frees this rank when one goes wrong."""

    def __init__(self, world: Any, backend: Backend, publish: Callable[[Event], None]) -> None:
        self._comm = world.Dup()
        self._backend, self._activity = backend, backend.activity
        self._publish = publish
        self._jobs: queue.Queue[JobState] = queue.Queue()
        self._last_progress = 0
        self._last_communicated = 0.0
        self._last_cpu = (0.0, 0.0)
        self._count_at_begin = 0
        self._waits_between_steps = False
        # Is told why the supervisor cannot go on. If this returns, the worker ends.
        self.on_failure: Callable[[str], None] = lambda _: None
        self.job = JobState("", phase=Phase.DONE)
        self.agreement = Agreement(world.Dup(), lambda: self.job.released)
        self.collectives = ByteCollectives(world, lambda: self.job.released)
        self._agreements = [self.agreement, self.collectives.agreement]
        threading.Thread(target=self._serve, name="hvdnb-supervisor", daemon=True).start()

    def begin(self, job: JobState) -> None:
        """Returns once all ranks have begun the job and can communicate."""
        self.job = job
        self._jobs.put(job)
        job.ready.wait()

    def end(self, failed: bool) -> None:
        """Returns once all ranks have ended the job. Peers may still talk in a process set."""
        self.job.phase = Phase.FAILED if failed else Phase.DONE
        self.job.changed.set()
        self.job.over.wait()

    def run_after_job(self, work: Callable[[], None]) -> None:
        """All ranks call this, for collectives that must not depend on how the job ended."""
        self.begin(JobState(self.job.id))
        try:
            work()
        except (Exception, KeyboardInterrupt):
            self.end(failed=True)
        else:
            self.end(failed=False)

    def waited_seconds(self) -> float:
        """For how long, in all, this rank has waited for others."""
        return self._activity.waited_seconds() + sum(a.waited_seconds for a in self._agreements)

    def begin_counting(self) -> None:
        self._count_at_begin = self._activity.queue_counts()[0]

    def has_communicated(self) -> bool:
        """Whether the framework's collectives have been used since `begin_counting`."""
        count = self._activity.queue_counts()[0]
        return count > self._count_at_begin or not self._activity.is_complete or self.job.training

    def waits_for_peers(self) -> bool:
        """In one of hvdnb's own waits, where nothing else of the job runs."""
        return self._waits_between_steps or any(each.waiting for each in self._agreements)

    def pending_collectives(self) -> tuple[int, int] | None:
        """The framework's counts, which stand still while a rank is stuck. None without any."""
        entered, left = self._activity.queue_counts()
        return (entered, left) if entered > left or self._activity.may_be_waiting() else None

    def is_transferring(self) -> bool:
        """Whether all ranks have come to a collective, and its data is on the way."""
        before = self._activity.communicated_seconds()
        is_inside = self._activity.communicated_seconds() > before or self._activity.in_flight() > 0
        return is_inside or self.collectives.is_transferring

    def wait_until_idle(self) -> None:
        """The back end ends a job a moment after `end` has returned."""
        self._jobs.join()

    def record(self) -> Recording:
        return Recording(self._activity, self._agreements, self._comm.size)

    def begin_loop_step(self) -> None:
        """After an interrupt, raises on all ranks before the same step, without a collective."""
        job = self.job
        job.loop_steps += 1  # Before the check, as a report reads the two the other way round.
        while job.interrupts and job.last_loop_step is None and not job.released:
            self._waits_between_steps = True
            try:
                time.sleep(0.002)
            finally:
                self._waits_between_steps = False
        if job.interrupts and job.loop_steps > (job.last_loop_step or 0):
            raise KeyboardInterrupt

    def add_process_sets(self, listed: list[Ranks], from_comms: list[Ranks]) -> None:
        job = self.job
        request = job.set_request = _SetRequest(listed, from_comms)
        job.changed.set()
        try:
            while request.answer.empty():
                if job.released:
                    raise Released("Another rank has left the cell.")
                time.sleep(0.002)
        finally:
            job.set_request = None
        if refusal := request.answer.get():
            raise UsageError(refusal)

    def _serve(self) -> None:
        try:
            while True:
                self._supervise(self._jobs.get())
                self._jobs.task_done()
        except BaseException:
            # Without its supervisor a worker would hang all others; its death is reported.
            os.write(2, traceback.format_exc().encode())
            self.on_failure(traceback.format_exc().splitlines()[-1])
            os._exit(70)

    def _supervise(self, job: JobState) -> None:
        self._backend.begin_job()
        job.ready.set()
        detector = StallDetector(SAVE_SECONDS) if is_batch_job() else StallDetector()
        began = time.monotonic()
        waited_for: tuple[int, ...] = ()
        while True:
            if job.phase == Phase.RUNNING:
                job.changed.wait(_ROUND_SECONDS)
                job.changed.clear()
            request = job.set_request
            reports = self._swap(job, self._report(job, request, time.monotonic() - began))
            decision = detector.decide(reports)
            if decision.over:
                break
            if decision.waited_for != waited_for and self._comm.rank == 0:
                self._publish(WaitingFor(list(waited_for := decision.waited_for)))
            if job.last_loop_step is None:
                job.last_loop_step = decision.last_loop_step
            if decision.stalled:
                waits = job.phase == Phase.RUNNING
                place = stacks.waiting_place(job.activity) if waits else None
                self._publish(Stalled(place, self._backend.stall_remedy))
                self._swap(job, reports[0])  # No rank may be released before it has told its place.
            if decision.add_process_sets and request:
                self._add_process_sets(job, request)
            if decision.release:
                if not job.released:
                    phases = Counter(Phase(report.phase).name for report in reports)
                    log.info("job %s: freeing the ranks, which are %s", job.id, dict(phases))
                job.released = True
                self._backend.abort()
            if decision.signal and job.phase == Phase.RUNNING:
                signal.pthread_kill(stacks.MAIN_THREAD, signal.SIGINT)
        self.agreement.settle(max(report.agreements for report in reports))
        most = max(report.byte_agreements for report in reports)
        self.collectives.settle(most, [report.transfers for report in reports])
        job.interrupted = detector.interrupted_at is not None
        job.is_split = any(report.is_split for report in reports)
        job.over.set()
        self._backend.end_job()

    def _add_process_sets(self, job: JobState, request: _SetRequest) -> None:
        wishes = self._comm.allgather((request.listed, request.from_comms))
        refusal = ""
        if all(listed == request.listed for listed, _ in wishes):
            from_comms = sorted(ranks for _, sets in wishes for ranks in sets)
            self._backend.add_process_sets([*request.listed, *from_comms])
        else:
            refusal = (
                f"The ranks ask for different process sets: {[listed for listed, _ in wishes]}. "
                "Every rank must add the same ones, in the same order."
            )
        job.set_request = None
        request.answer.put(refusal)

    def _report(self, job: JobState, request: _SetRequest | None, elapsed: float) -> RankState:
        # First: once the rank has ended the job, its counts no longer change.
        phase, computing = job.phase, False
        entered, left = self._activity.queue_counts()
        progress = entered + left + sum(agreement.count for agreement in self._agreements)
        # Tensors also stay queued behind a slow transfer, or while NCCL connects.
        communicated = self._activity.communicated_seconds()
        is_transferring = communicated > self._last_communicated or self._activity.in_flight() > 0
        self._last_communicated = communicated
        if phase == Phase.RUNNING:
            if request:
                phase = Phase.ADDING_PROCESS_SETS
            elif any(agreement.waiting for agreement in self._agreements):
                phase = Phase.WAITING
            elif entered > left and not is_transferring:
                phase, computing = Phase.WAITING, self._is_computing()
            elif progress == self._last_progress and self._activity.may_be_waiting():
                phase = Phase.RUNNING if self._is_computing() else Phase.MAYBE_WAITING
        self._last_progress = progress
        if phase == Phase.MAYBE_WAITING:
            progress += stacks.main_thread_cpu_ns()  # It stands still while a call blocks.
        return RankState(
            phase=phase,
            clock_ms=int(elapsed * 1000),
            progress=progress,
            computing=computing,
            training=job.training,
            saving=job.finishes_saving,
            # A batch job hears of its end from several sides, which is not insisting.
            interrupts=min(job.interrupts, 1) if is_batch_job() else job.interrupts,
            agreements=self.agreement.count,
            loop_steps=job.loop_steps,
            is_split=job.is_split,
            byte_agreements=self.collectives.agreement.count,
            transfers=self.collectives.transfers,
        )

    def _is_computing(self) -> bool:
        """Whether threads other than the collectives' and this one have used a tenth of a core."""
        now = time.monotonic()
        used = time.process_time() - time.thread_time() - self._activity.cpu_seconds()
        (then, before), self._last_cpu = self._last_cpu, (now, used)
        return used - before > 0.1 * (now - then)

    def _swap(self, job: JobState, report: RankState) -> list[RankState]:
        row = array("q", report)
        table = row * self._comm.size
        request = self._comm.Iallgather(row, table)
        # A blocking MPI call would spin on the compute cores.
        pause = 0.0001
        while not request.Test():
            time.sleep(pause)
            pause = min(2 * pause, 0.01 if job.phase == Phase.RUNNING else 0.002)
        return [RankState(*table[i : i + len(row)]) for i in range(0, len(table), len(row))]
