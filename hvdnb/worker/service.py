"""Answers the notebook's requests on one worker."""

import os
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hvdnb import serialization
from hvdnb.backends.horovod_tf import uncounted
from hvdnb.errors import UsageError
from hvdnb.protocol.events import Finished, Greeting
from hvdnb.protocol.rank_files import RankFiles
from hvdnb.protocol.shared_memory import SharedMemory
from hvdnb.serialization import variables
from hvdnb.worker import stacks
from hvdnb.worker.context import Worker
from hvdnb.worker.inbox import Inbox, spread
from hvdnb.worker.output import OutputPump
from hvdnb.worker.pushed_code import PushedCode
from hvdnb.worker.shell import Shell, call_user_code
from hvdnb.worker.stall_detector import Phase
from hvdnb.worker.supervisor import JobState

Answer = tuple[dict[str, Any], list[memoryview]]


class Service:
    """Each public method is an operation that the notebook can request by name."""

    def __init__(
        self,
        worker: Worker,
        shell: Shell,
        pump: OutputPump,
        comm: Any,
        facts: dict[str, Any],
        files: RankFiles,
    ) -> None:
        self._worker = worker
        self._shell = shell
        self._pump = pump
        self._comm = comm
        self._facts = facts
        self._is_first_on_host = facts["local_rank"] == 0 or worker.rank == 0
        self._files = files
        self._inbox = Inbox()
        self._outbox: list[memoryview] = []
        self._timeline: dict[str, Any] = {}
        self._pushed = PushedCode(shell.namespace)
        # Whether the notebook that sent the current job has this worker's version.
        self._same_keras = True
        # An interrupt travels on another channel, and can overtake its job.
        self._early_interrupt = ""
        self._job_change = threading.Lock()
        self._idle_since: float | None = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        since = self._idle_since
        return 0.0 if since is None else time.monotonic() - since

    def hello(self) -> Answer:
        self._worker.publish(Greeting())
        busy = self._idle_since is None
        return self._facts | {"job": self._worker.supervisor.job.id if busy else None}, []

    def where(self) -> Answer:
        busy = self._worker.supervisor.job.phase == Phase.RUNNING
        stack = stacks.main_stack() if busy else "  idle"
        return {"busy": busy, "in_tensorflow": stacks.in_tensorflow(), "stack": stack}, []

    def complete(self, text: str) -> Answer:
        return {"names": self._shell.names_starting_with(text)}, []

    def flush_log(self) -> Answer:
        self._pump.send()
        return {}, []

    def interrupt(self, job: str) -> Answer:
        with self._job_change:
            state = self._worker.supervisor.job
            if state.id == job:
                state.interrupts += 1
                state.changed.set()
            else:
                self._early_interrupt = job
        return {}, []

    def reaches(self, way: list[Any]) -> Answer:
        return {"answer": SharedMemory(*way).take(0, memoryview(bytearray(1)))}, []

    def upload(
        self,
        offset: int,
        sizes: list[int] | None,
        buffers: Sequence[memoryview] = (),
        shared: list[Any] | None = None,
    ) -> Answer:
        """Takes one piece of the next job's input. The first comes with the parts' sizes."""
        self._idle_since = time.monotonic()
        if sizes:
            self.discard()
            total = sum(map(serialization.padded, sizes))
            serialization.check_memory(total, "The workers")
            self._inbox = Inbox(sizes, is_for_host=self._worker.rank == 0)
        room = self._inbox.data[offset:]
        if shared:
            way, slot, length = shared
            if not SharedMemory(*way).take(slot, room.data[:length]):
                raise UsageError("The notebook's shared memory has gone. Send the data again.")
        else:
            room[: len(buffers[0])] = np.frombuffer(buffers[0], np.uint8)
        return {}, []

    def download(self, part: int, offset: int) -> Answer:
        self._idle_since = time.monotonic()
        return {}, [self._outbox[part][offset : offset + serialization.CHUNK]]

    def timeline(self) -> Answer:
        recorded, self._timeline = self._timeline, {}
        return recorded, []

    def discard(self) -> Answer:
        self._inbox, self._outbox = Inbox(), []
        return {}, []

    async def job(self, job: str, ranks: list[int], task: str, **arguments: Any) -> Answer:
        """Runs a task on `ranks`. All ranks get the request, since all must bring Horovod up."""
        worker, supervisor = self._worker, self._worker.supervisor
        with self._job_change:
            state = supervisor.job = JobState(job, interrupts=self._early_interrupt == job)
        self._idle_since = None
        self._files.mark_busy(True)
        worker.reset()
        self._shell.was_interrupted = False
        parts = self._take_input(arguments.pop("sizes"))
        self._shell.follow_notebook(*arguments.pop("notebook"))
        self._same_keras = arguments.pop("same_keras", True)
        self._pump.open(worker.publish)
        supervisor.begin(state)
        worker.recording = supervisor.record() if arguments.pop("timeline", False) else None
        failed = False
        try:
            if worker.rank in ranks:
                await self._run(task, parts, **arguments)
        except BaseException as error:
            failed = True
            if worker.spec.strategy == "tf" and uncounted.left_strategy_collective(error):
                uncounted.abort_strategy()
            is_stop = isinstance(error, KeyboardInterrupt)
            self._pump.log(
                "Interrupted." if is_stop else "".join(traceback.format_exception(error))
            )
            self._pump.send()
            worker.publish(
                stacks.describe_failure(error, state.released, self._shell.was_interrupted)
            )
        code_ended = time.monotonic_ns()
        worker.finish(failed)
        self._timeline = worker.recording.finish(code_ended) if worker.recording else {}
        worker.recording = None
        self._pump.close()
        sizes = [part.nbytes for part in self._outbox]
        self._idle_since = time.monotonic()
        self._files.mark_busy(False)
        worker.publish(Finished(state.interrupted, sizes, worker.fitted))
        return {}, []

    def _take_input(self, shared_sizes: list[int] | None) -> list[memoryview]:
        """Input for all ranks has crossed from the notebook once, and goes on by MPI."""
        inbox = self._inbox
        self.discard()
        if shared_sizes:
            return spread(inbox, shared_sizes, self._comm, self._is_first_on_host)
        return inbox.parts()

    async def _run(self, task: str, parts: list[memoryview], **arguments: Any) -> None:
        if task == "cell":
            keep_value = arguments.pop("keep_value")
            value = await self._shell.run_cell(**arguments, show=not keep_value)
            self._pushed.report_differences()
            if keep_value:
                # The code has run, and its last value is often there by chance.
                self._outbox = serialization.pack({"value": None})
                with suppress(UsageError):
                    self._outbox = call_user_code(lambda: self._pack({"value": value}))
            return
        tasks: dict[str, Callable[..., None]] = {
            "call": self._call,
            "push": self._push,
            "pull": self._pull,
        }
        call_user_code(lambda: tasks[task](parts, **arguments))

    def _call(self, parts: list[memoryview]) -> None:
        function, args, kwargs = serialization.unpack(parts)["call"]
        # A function that came by value has a bare scope; there it finds the cells' variables.
        scope = getattr(function, "__globals__", {"__spec__": None})
        if "__spec__" not in scope:
            scope.update(self._shell.namespace | scope)
        self._outbox = self._pack({"the result": function(*args, **kwargs)})

    def _push(self, parts: list[memoryview]) -> None:
        self._pushed.define(serialization.unpack(parts))

    def _pull(self, parts: list[memoryview], names: list[str]) -> None:
        remedy = "Define it in a %%hvd cell first."
        self._outbox = self._pack(
            variables.pick(self._shell.namespace, names, "on the workers", remedy)
        )

    def _pack(self, values: dict[str, Any]) -> list[memoryview]:
        return serialization.pack(values, self._same_keras)


def end_when_idle(service: Service, seconds: float, say: Callable[[str], None]) -> None:
    def watch() -> None:
        while (left := seconds - service.idle_seconds) > 0:
            time.sleep(left)
        say(f"The workers were stopped after {seconds:g} s without a cell (--idle-timeout).")

    threading.Thread(target=watch, name="hvdnb-idle", daemon=True).start()


def exit_tidily(shell: Shell) -> None:
    """Closes the files that cells left open, without waiting for MPI or TensorFlow."""
    with suppress(Exception):
        shell.namespace.clear()
    os._exit(143)
