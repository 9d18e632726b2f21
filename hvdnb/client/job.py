"""One job on the workers, as the notebook knows it. Views only render this state."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Self

from hvdnb.agent.usage import Usage
from hvdnb.client import agents
from hvdnb.client.connection import Connection
from hvdnb.client.deadline import Deadline
from hvdnb.client.diagnosis import diagnose
from hvdnb.client.job_report import JobReport
from hvdnb.client.merge import HOLD_SECONDS, Entry, Merger
from hvdnb.client.transcripts import Transcripts
from hvdnb.errors import ClusterError, HvdnbError
from hvdnb.protocol.events import Asking, Event, Failed, Output, Progress, Stalled
from hvdnb.protocol.requests import Answer, Done, Interrupt

if TYPE_CHECKING:
    from hvdnb.client.recording.scribe import Scribe

_TICK_SECONDS = 0.05
_STATE_SECONDS = 0.5
# A job whose ranks can all be freed has ended by then, and its error says the same.
_EARLY_ERROR_SECONDS = 1.5


class Job(JobReport):
    """Follows the ranks' events and output on a thread of its own, and passes interrupts on."""

    def __init__(
        self,
        connection: Connection,
        id: str,
        ranks: Sequence[int],
        show: str | int = "merged",
        scribe: "Scribe | None" = None,
    ) -> None:
        super().__init__(ranks)
        self.id = id
        self.scribe = scribe
        self.shown_ranks = [show] if isinstance(show, int) else self.ranks
        self.placements = connection.placements
        # From the request to the last rank's end.
        self.seconds = 0.0
        self.checks_drift = True
        self.timeline: Path | None = None
        # The notebook's thread calls it, however the job has ended.
        self.when_over: Callable[[], None] = lambda: None
        self.replies: list[Future[Done]] = []
        self.done = threading.Event()
        self._last_questions: dict[int, int] = {}
        self._connection = connection
        self._inbox: queue.SimpleQueue[tuple[int, Event] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._merger = Merger(self.shown_ranks, merge=show != "all")
        self._transcripts = Transcripts(self.ranks)
        # Merged, and not yet taken by a view.
        self._ready: list[Entry] = []
        self._unfinished: dict[int, tuple[str, float]] = {}
        self._deadline: Deadline | None = None
        self._show_error_at: float | None = None
        self._state_at = time.monotonic() + _STATE_SECONDS
        self._is_rescuing = False

    def start(self) -> Self:
        """Before the request is sent."""
        self._connection.listener = self._hear
        for heard in self._connection.backlog:
            self._hear(*heard)
        self._connection.backlog.clear()
        threading.Thread(target=self._follow, name="hvdnb-job", daemon=True).start()
        return self

    def answer(self, rank: int, text: str | None) -> None:
        with self._lock:
            questions = dict(self.questions)
            question, self.questions = questions.pop(rank, None), questions
        if question:
            self._connection.send([rank], Answer(question.serial, text))

    def interrupt(self) -> None:
        """Safe in a signal handler."""
        self._inbox.put(None)

    @property
    def transcripts_version(self) -> int:
        return self._transcripts.version

    def transcripts(self) -> dict[int, str]:
        with self._lock:
            return self._transcripts.texts()

    def read_usage(self) -> dict[int, Usage]:
        return agents.read_usage(self._connection.record)

    def take_output(self, holds_back: bool = True) -> list[Entry]:
        self._merge(is_over=self.done.is_set() or not holds_back)
        with self._lock:
            entries, self._ready = self._ready, []
        return entries

    def unfinished_line(self) -> Entry | None:
        """A line that a rank has been writing for a while, such as a progress bar."""
        with self._lock:
            for rank, (text, since) in sorted(self._unfinished.items()):
                if rank in self.shown_ranks and time.monotonic() > since + HOLD_SECONDS / 2:
                    return Entry("stdout", text, [rank])
        return None

    def _merge(self, is_over: bool) -> None:
        with self._lock:
            entries = self._merger.take(float("inf") if is_over else time.monotonic())
            notices = self.losses.take_notices(is_over)
            self._pass_on([*entries, *(Entry("stderr", n, self.shown_ranks) for n in notices)])

    def _pass_on(self, entries: list[Entry]) -> None:
        """With the lock."""
        self._ready += entries
        if self.scribe:
            self.scribe.add_output(entries)

    def _hear(self, job: str, rank: int, event: Event) -> None:
        if job == self.id and not self.done.is_set():
            self._inbox.put((rank, event))

    def _follow(self) -> None:
        began = time.monotonic()
        check_at = began + _TICK_SECONDS
        try:
            while self._goes_on() and not self.unresponsive:
                try:
                    item = self._inbox.get(timeout=_TICK_SECONDS)
                except queue.Empty:
                    pass
                else:
                    if item:
                        self._apply(*item)
                    else:
                        self._send_interrupt()
                if time.monotonic() >= check_at:
                    check_at = time.monotonic() + _TICK_SECONDS
                    self._check()
        except ClusterError as error:
            self.loss = error
        finally:
            self.seconds = time.monotonic() - began
            self._end()

    def _goes_on(self) -> bool:
        return len(self.finished) < self._connection.size

    def _end(self) -> None:
        try:
            if self.scribe:
                self._merge(is_over=True)
                self.scribe.end(self)
        finally:
            self.done.set()

    def _apply(self, rank: int, event: Event) -> None:
        if isinstance(event, Output):
            self._add_output(rank, event)
        if self.scribe and isinstance(event, Progress):
            self.scribe.add_progress(rank, event)
        if isinstance(event, Asking) and event.serial != self._last_questions.get(rank):
            with self._lock:
                self._last_questions[rank] = event.serial
                self.questions = self.questions | {rank: event}
        self.add(rank, event)
        if isinstance(event, Failed | Stalled):
            self._deadline = self._deadline or Deadline(self._connection)
        if isinstance(event, Failed) and not event.follow_on and self._show_error_at is None:
            self._show_error_at = time.monotonic() + _EARLY_ERROR_SECONDS

    def _add_output(self, rank: int, output: Output) -> None:
        now = time.monotonic()
        with self._lock:
            for kind, text in output.items:
                self._merger.add(rank, kind, text, now)
                if kind in ("stdout", "stderr"):
                    self._transcripts.add(rank, text)
            _, since = self._unfinished.pop(rank, ("", now))
            if output.unfinished:
                self._unfinished[rank] = output.unfinished, now if output.items else since

    def _send_interrupt(self) -> None:
        if self._is_rescuing:
            raise ClusterError("The workers have failed, and their variables are being rescued.")
        self.interrupts += 1
        self._deadline = self._deadline or Deadline(self._connection)
        self._interrupt_ranks()

    def _interrupt_ranks(self) -> None:
        self._connection.send(range(self._connection.size), Interrupt(self.id))

    def _check(self) -> None:
        self._connection.check_alive()
        for reply in self.replies:
            if reply.done():
                self._connection.result(reply)
        self._look_for_rescue()
        if self._deadline and not self._is_rescuing:
            self._show_error_if_due()
            self._tell(self._deadline.check())
            self.unresponsive = self._deadline.missed
        if self.scribe:
            self._merge(is_over=False)  # No view takes a background cell's output.
            self.scribe.save_if_due()

    def _look_for_rescue(self) -> None:
        if not self._is_rescuing and time.monotonic() > self._state_at:
            self._state_at = time.monotonic() + _STATE_SECONDS
            if self._connection.record.state().is_rescuing:
                self._is_rescuing = True
                self._tell("hvdnb: the workers have failed; rescuing their variables")

    def _show_error_if_due(self) -> None:
        """Another rank may be inside an operation that takes minutes."""
        if self._show_error_at is not None and time.monotonic() > self._show_error_at:
            self._show_error_at = float("inf")
            if isinstance(error := diagnose(self), HvdnbError):
                self._tell(error.cause)

    def _tell(self, notice: str | None) -> None:
        if notice:
            with self._lock:
                self._ready.append(Entry("stderr", notice, self.shown_ranks))
