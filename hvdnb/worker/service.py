"""Answers the notebook's requests on one worker."""

import asyncio
import os
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import psutil
from msgspec import Struct
from msgspec.structs import replace

from hvdnb import serialization
from hvdnb.config.batch_mode import is_batch_job
from hvdnb.errors import EndReason, UsageError
from hvdnb.protocol import requests, shared_memory
from hvdnb.protocol.endings import Ending
from hvdnb.protocol.events import Failed, Greeting
from hvdnb.protocol.rank_files import RankFiles
from hvdnb.protocol.requests import Done, JobRequest, Request, WorkerInfo
from hvdnb.serialization import variables
from hvdnb.system.logs import log
from hvdnb.worker import stacks
from hvdnb.worker.assembly import Rank
from hvdnb.worker.inbox import Inbox, make_room, spread
from hvdnb.worker.interrupts import call_user_code
from hvdnb.worker.job_runner import JobRunner
from hvdnb.worker.output import OutputPump
from hvdnb.worker.pushed_code import PushedCode
from hvdnb.worker.rescue.saving import Saving
from hvdnb.worker.shell import Shell
from hvdnb.worker.stall_detector import Phase
from hvdnb.worker.supervisor import JobState
from hvdnb.worker.sweep.groups import Groups
from hvdnb.worker.sweep.trials import Sweep

_EVALUATE_SECONDS = 5.0


class Service:
    """Holds what passes between requests: a job's input, its result and its recording."""

    def __init__(
        self,
        rank: Rank,
        shell: Shell,
        pump: OutputPump,
        comm: Any,
        info: WorkerInfo,
        files: RankFiles,
    ) -> None:
        worker = self._worker = rank.worker
        self._questions, self._debugger = rank.questions, rank.debugger
        self._groups = Groups(worker, comm)
        self._sweep: Sweep | None = None
        self._shell = shell
        self._pump = pump
        self._comm = comm
        self._info = info
        self._is_first_on_host = info.local_rank == 0 or worker.rank == 0
        self._files = files
        self._inbox = Inbox()
        self._is_spreading = self._is_halted = False
        self._saving: Saving | None = None
        self._outbox: list[memoryview] = []
        self._runner = JobRunner(worker, self._keep_error)
        self._pushed = PushedCode(shell.namespace)
        # Whether the notebook that sent the current job has this worker's version.
        self._same_keras = True
        # An interrupt travels on another channel, and can overtake its job.
        self._early_interrupt = ""
        self._job_change = threading.Lock()
        self._idle_since: float | None = time.monotonic()
        self._awake_at = 0.0

    @property
    def idle_seconds(self) -> float:
        since = self._idle_since
        return 0.0 if since is None else time.monotonic() - max(since, self._awake_at)

    async def answer(
        self, request: Request[Any], buffers: Sequence[memoryview]
    ) -> Struct | memoryview:
        log.debug("got %s", type(request).__name__)
        match request:
            case requests.Hello():
                self._worker.publish(Greeting())
                job = self._worker.supervisor.job.id if self._idle_since is None else None
                return replace(self._info, job=job, is_in_trial=bool(self._worker.trial))
            case requests.LastError():
                return self._debugger.last_error
            case requests.Evaluate():
                return requests.Text(await self._evaluate(request))
            case requests.Answer():
                self._questions.hear(request.serial, request.text)
            case requests.Where():
                return self._where()
            case requests.Complete():
                return requests.Names(self._shell.names_starting_with(request.text))
            case requests.Reaches():
                return requests.YesOrNo(
                    shared_memory.take(request.way, 0, memoryview(bytearray(1)))
                )
            case requests.Download():
                self._idle_since, start = time.monotonic(), request.offset
                return self._outbox[request.part][start : start + serialization.CHUNK]
            case requests.FetchTimeline():
                recorded, self._runner.timeline = self._runner.timeline, None
                assert recorded
                return recorded
            case requests.RescueState():
                assert self._saving
                return self._saving.state
            case requests.FetchRescued(part=part, offset=start):
                assert self._saving
                return self._saving.parts[part][start : start + request.size]
            case requests.Rescue():
                self._is_halted |= request.halts
                self._saving = Saving(self._worker, self._shell, request.halts)
            case requests.StayAwake():
                self._awake_at = time.monotonic()
            case requests.FlushLog():
                self._pump.send()
            case requests.Interrupt():
                self._interrupt(request.job)
            case requests.Upload():
                self._upload(request, buffers)
            case requests.Discard():
                self._discard()
            case JobRequest() if not self._is_halted:
                await self._run_job(request)
        return Done()

    def _where(self) -> requests.Stack:
        supervisor = self._worker.supervisor
        busy = supervisor.job.phase == Phase.RUNNING
        stack = stacks.main_stack() if busy else "  idle"
        answer = requests.Stack(busy, stacks.in_tensorflow(), stack, supervisor.job.finishes_saving)
        is_transferring = self._is_spreading or supervisor.is_transferring()
        if is_transferring and (carried := psutil.net_io_counters()):
            answer.network_bytes = carried.bytes_sent + carried.bytes_recv
        return answer

    async def _evaluate(self, request: requests.Evaluate) -> str:
        """On a thread, since it may never end."""
        arguments = request.expression, request.place, self._shell.namespace
        try:
            work = asyncio.to_thread(self._debugger.evaluate, *arguments)
            return await asyncio.wait_for(work, _EVALUATE_SECONDS)
        except TimeoutError:
            return f"(no value within {_EVALUATE_SECONDS:g} s)"

    def _interrupt(self, job: str) -> None:
        with self._job_change:
            state = self._worker.supervisor.job
            if state.id == job:
                state.interrupts += 1
                state.interrupted_at = time.monotonic()
                state.changed.set()
            else:
                self._early_interrupt = job

    def _upload(self, request: requests.Upload, buffers: Sequence[memoryview]) -> None:
        self._idle_since = time.monotonic()
        if request.sizes:
            self._discard()
            self._inbox = make_room(request.sizes, self._info.rank)
        room = self._inbox.data[request.offset :]
        if request.shared:
            memory, slot, length = request.shared
            if not shared_memory.take(memory, slot, room.data[:length]):
                raise UsageError("The notebook's shared memory has gone. Send the data again.")
        else:
            room[: len(buffers[0])] = np.frombuffer(buffers[0], np.uint8)

    def _discard(self) -> None:
        self._inbox, self._outbox = Inbox(), []

    async def _run_job(self, request: JobRequest) -> None:
        self._prepare_for(request)
        worker, supervisor, job = self._worker, self._worker.supervisor, request.job
        with self._job_change:
            state = supervisor.job = JobState(job, interrupts=self._early_interrupt == job)
        self._idle_since = self._saving = None
        self._files.mark_busy(True)
        if worker.census:
            worker.census.begin_job(self._sweep.source if self._sweep else _source_of(request))
        self._shell.signal_handlers.restore_interrupt()
        parts: list[memoryview] = []
        refusal = None
        try:
            parts = self._take_input(request.sizes)
        except UsageError as error:
            refusal = error
        self._same_keras = request.same_keras
        self._pump.open(worker.publish)
        is_recorded = isinstance(request, requests.RunCell) and request.timeline
        with self._scope_of(request), self._runner.running(state, is_recorded):
            self._shell.follow_notebook(*request.notebook)
            if refusal:
                raise refusal
            if self._info.rank in request.ranks:
                await self._run(request, parts)
        if not isinstance(request, requests.RunTrial):
            self._take_census()
        self._pump.close()
        self._idle_since = time.monotonic()
        self._files.mark_busy(False)
        worker.publish(self._runner.finished([part.nbytes for part in self._outbox]))

    def _prepare_for(self, request: JobRequest) -> None:
        is_trial = isinstance(request, requests.RunTrial)
        self._groups.enter(tuple(request.ranks) if is_trial else self._groups.everyone)
        self._questions.has_audience = request.has_audience and not is_batch_job()
        if not is_trial:
            self._sweep = None
        is_users_call = isinstance(request, requests.Call) and not request.is_internal
        if is_users_call or isinstance(request, requests.RunCell | requests.BeginSweep):
            self._debugger.forget_error()

    def _scope_of(self, request: JobRequest) -> AbstractContextManager[None]:
        if isinstance(request, requests.RunTrial):
            assert self._sweep
            return self._sweep.scope(request)
        if isinstance(request, requests.PostMortem):
            # What is assigned at the prompt stays, unless the error was a trial's.
            of_trial = self._debugger.variables_of_error
            return self._shell.scratch(of_trial) if of_trial else nullcontext()
        return nullcontext()

    def _take_census(self) -> None:
        self._worker.scattered.check(self._shell.namespace)
        if self._worker.census:
            # It fails only when a rank has died, and then the last census has to do.
            with suppress(RuntimeError):
                self._worker.census.take_after_job(self._comm.allgather)

    def _keep_error(self, error: BaseException, failure: Failed) -> None:
        of_trial = self._shell.namespace if self._worker.trial else {}
        self._debugger.keep(error, failure.follow_on, of_trial)
        is_stop = isinstance(error, KeyboardInterrupt)
        self._pump.log("Interrupted." if is_stop else "".join(traceback.format_exception(error)))
        self._pump.send()

    def _take_input(self, shared_sizes: list[int] | None) -> list[memoryview]:
        """Input for all ranks has crossed from the notebook once, and goes on by MPI."""
        inbox = self._inbox
        self._discard()
        if not shared_sizes:
            return inbox.parts()
        self._is_spreading = True
        try:
            return spread(inbox, shared_sizes, self._comm, self._is_first_on_host)
        finally:
            self._is_spreading = False

    async def _run(self, request: JobRequest, parts: list[memoryview]) -> None:
        try:
            await self._do(request, parts)
        finally:
            self._debugger.end_job()

    async def _do(self, request: JobRequest, parts: list[memoryview]) -> None:
        match request:
            case requests.RunCell():
                await self._run_cell(request)
            case requests.PostMortem():
                call_user_code(self._debugger.post_mortem)
            case requests.BeginSweep():
                self._sweep = Sweep(request, parts, self._shell, self._questions, self._pushed)
            case requests.RunTrial() if self._sweep:
                self._outbox = await self._sweep.run(request)
            case requests.Call():
                call_user_code(lambda: self._call(parts))
            case requests.Push():
                call_user_code(lambda: self._push(serialization.unpack(parts), request.is_scatter))
            case requests.Pull(names=names):
                call_user_code(lambda: self._pull(names))

    async def _run_cell(self, cell: requests.RunCell) -> None:
        value = await self._shell.run_cell(cell.source, cell.name, show=not cell.keep_value)
        self._pushed.report_differences()
        if cell.keep_value:
            # The code has run, and its last value is often there by chance.
            self._outbox = serialization.pack({"value": None})
            with suppress(UsageError):
                self._outbox = call_user_code(lambda: self._pack({"value": value}))

    def _push(self, values: dict[str, Any], is_scatter: bool) -> None:
        self._pushed.define(values)
        self._worker.scattered.forget(values)
        if is_scatter:
            self._worker.scattered.note(values, values)

    def _call(self, parts: list[memoryview]) -> None:
        function, args, kwargs = serialization.unpack(parts)["call"]
        self._shell.prepare_function(function)
        self._outbox = self._pack({"the result": function(*args, **kwargs)})

    def _pull(self, names: list[str]) -> None:
        remedy = "Define it in a %%hvd cell first."
        for name in (name.partition(".")[0] for name in names):
            if name not in self._shell.namespace and (lost := self._worker.explain_lost(name)):
                raise UsageError(lost)
        self._outbox = self._pack(
            variables.pick(self._shell.namespace, names, "on the workers", remedy)
        )

    def _pack(self, values: dict[str, Any]) -> list[memoryview]:
        return serialization.pack(values, self._same_keras)


def _source_of(request: JobRequest) -> str:
    return request.source if isinstance(request, requests.RunCell | requests.BeginSweep) else ""


def end_when_idle(service: Service, seconds: float, say: Callable[[Ending], None]) -> None:
    def watch() -> None:
        while (left := seconds - service.idle_seconds) > 0:
            time.sleep(left)
        text = f"The workers were stopped after {seconds:g} s without a cell (--idle-timeout)."
        say(Ending(EndReason.IDLE, text))

    threading.Thread(target=watch, name="hvdnb-idle", daemon=True).start()


def exit_tidily(shell: Shell) -> None:
    """Closes the files that cells left open, without waiting for MPI or TensorFlow."""
    with suppress(Exception):
        shell.namespace.clear()
    os._exit(143)
