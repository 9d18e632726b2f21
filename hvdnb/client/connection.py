"""A live connection to one launch of the workers. No wait here outlasts the cluster."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from hvdnb.client.link import Link, Listener, Reply, connection_file
from hvdnb.client.registry import Record
from hvdnb.errors import ClusterError, UsageError
from hvdnb.protocol.events import Event
from hvdnb.system.error_hints import explain

_ATTACH_SECONDS = 20
_POLL_SECONDS = 0.05


class Connection:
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
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._link.close(linger=0)

    def check_alive(self) -> None:
        if reason := self.record.why_ended():
            lines = [reason, explain(reason), f"The logs are in {self.record.folder}"]
            raise ClusterError("\n".join(filter(None, lines)))

    def send(
        self, ranks: Iterable[int], operation: str, /, urgent: bool = False, **arguments: Any
    ) -> list[Future[Reply]]:
        buffers = arguments.pop("buffers", ())
        engines = [self._engines[rank] for rank in ranks]
        return self._link.request(engines, operation, arguments, buffers, urgent)

    def result(self, future: Future[Reply]) -> Reply:
        while not wait([future], _POLL_SECONDS).done:
            self.check_alive()
        content, buffers = future.result()
        if "refused" in content:
            raise UsageError(content["refused"])
        if "crashed" in content:
            raise ClusterError(f"A worker failed inside hvdnb:\n{content['crashed']}")
        return content, buffers

    def ask_all(self, operation: str, seconds: float) -> list[dict[str, Any] | None]:
        """Each rank's answer, or None where native code holds the GIL."""
        futures = self.send(range(self.size), operation, urgent=True)
        wait(futures, seconds)
        return [self.result(future)[0] if future.done() else None for future in futures]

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
        futures: Sequence[Future[Reply]] = ()

        def all_answer() -> bool:
            nonlocal futures
            subscribed = len(self._heard) == self.size
            futures = self._link.request(engines, "hello", urgent=True)
            return not wait(futures, 1.0).not_done and subscribed

        self._await(all_answer)
        answers = zip(engines, (self.result(future)[0] for future in futures), strict=True)
        by_rank = sorted(answers, key=lambda answer: answer[1]["rank"])
        self._engines = [engine for engine, _ in by_rank]
        self.facts = [facts for _, facts in by_rank]
        world = [(facts["rank"], facts["size"]) for facts in self.facts]
        if world != [(rank, self.size) for rank in range(self.size)]:
            raise ClusterError(
                f"The workers do not form one world of {self.size}: (rank, size) is {world}. "
                "Horovod and the launcher must use the same MPI; run `hvdnb setup --force`."
            )

    def _await(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.check_alive()
            if time.monotonic() > self._give_up_at:
                raise ClusterError(
                    f"The workers of {self.record.name} do not answer. See the logs in "
                    f"{self.record.folder}"
                )
            time.sleep(_POLL_SECONDS)
