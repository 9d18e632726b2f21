"""A live connection to one launch of the workers. No wait here outlasts the cluster."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress

from hvdnb.client.link import Link, Listener, connection_file
from hvdnb.client.registry import Record
from hvdnb.errors import ClusterError
from hvdnb.protocol.events import Event
from hvdnb.protocol.requests import Hello, Reply, Request, WorkerInfo
from hvdnb.system.error_hints import explain

_ATTACH_SECONDS = 20
_POLL_SECONDS = 0.05


class Connection:
    """Sends requests to ranks. It is made once all of them have answered."""

    def __init__(
        self, record: Record, show_stage: Callable[[str], None], patience: float = _ATTACH_SECONDS
    ) -> None:
        self.record = record
        # The coordinator has deadlines for the hosts, and a queue takes as long as it takes.
        while not (state := record.state()).placements:
            self.check_alive()
            show_stage(state.stage)
            time.sleep(_POLL_SECONDS)
        show_stage("Starting the workers" if state.job else "")
        self.placements = state.placements
        self.size = len(self.placements)
        self.listener: Listener | None = None
        # Events from before a listener was set; they belong to a job that is already running.
        self.backlog: list[tuple[str, int, Event]] = []
        self._heard: set[int] = set()
        self._give_up_at = time.monotonic() + patience
        self._await(self._connection_file_is_whole)
        self._link = Link(record.folder, self._hear)
        try:
            self._await(lambda: len(self._link.engines()) >= self.size)
            self._greet()
            record.log.info("connected to %d workers", self.size)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._link.close(linger=0)

    def ignore_events(self) -> None:
        """Until the next listener is set. Other notebooks' jobs would fill the backlog."""
        self.listener = lambda job, rank, event: None
        self.backlog.clear()

    def check_alive(self) -> None:
        if ending := self.record.ending():
            lines = [ending.text, explain(ending.text), f"The logs are in {self.record.folder}"]
            raise ClusterError("\n".join(filter(None, lines)), reason=ending.reason)

    def send(
        self, ranks: Iterable[int], request: Request[Reply], buffers: Sequence[memoryview] = ()
    ) -> list[Future[Reply]]:
        engines = [self._engines[rank] for rank in ranks]
        self.record.log.debug("sending %s to %d ranks", type(request).__name__, len(engines))
        return self._link.request(engines, request, buffers)

    def result(self, future: Future[Reply]) -> Reply:
        while not wait([future], _POLL_SECONDS).done:
            self.check_alive()
        return future.result()

    def ask_all(
        self, request: Request[Reply], seconds: float, ranks: Sequence[int] | None = None
    ) -> list[Reply | None]:
        """Each rank's reply to an urgent request, or None where native code holds the GIL."""
        futures = self.send(ranks or range(self.size), request)
        wait(futures, seconds)
        return [future.result() if future.done() else None for future in futures]

    def _hear(self, job: str, rank: int, event: Event) -> None:
        self._heard.add(rank)
        if self.listener:
            self.listener(job, rank, event)
        elif job:
            self.backlog.append((job, rank, event))

    def _connection_file_is_whole(self) -> bool:
        with suppress(FileNotFoundError, ValueError):
            return bool(json.loads(connection_file(self.record.folder).read_text()))
        return False

    def _greet(self) -> None:
        engines = self._link.engines()
        # A new subscription takes a moment, and a new engine drops what comes too early.
        futures: Sequence[Future[WorkerInfo]] = ()

        def all_answer() -> bool:
            nonlocal futures
            subscribed = len(self._heard) == self.size
            futures = self._link.request(engines, Hello())
            return not wait(futures, 1.0).not_done and subscribed

        self._await(all_answer)
        answers = zip(engines, map(self.result, futures), strict=True)
        by_rank = sorted(answers, key=lambda answer: answer[1].rank)
        self._engines = [engine for engine, _ in by_rank]
        self.workers = [info for _, info in by_rank]

    def _await(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.check_alive()
            if time.monotonic() > self._give_up_at:
                raise ClusterError(
                    f"The workers of {self.record.name} do not answer. See the logs in "
                    f"{self.record.folder}"
                )
            time.sleep(_POLL_SECONDS)
