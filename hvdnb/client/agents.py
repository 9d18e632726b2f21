"""Questions to the hosts' agents. They are answered whatever the workers are doing."""

import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from hvdnb.agent.messages import Answer, Ask, Topic
from hvdnb.agent.ticket import LOOPBACK, Ticket
from hvdnb.agent.usage import Usage
from hvdnb.client.registry import Record
from hvdnb.coordinator.state import TICKET_FILE
from hvdnb.protocol import codec
from hvdnb.protocol.rank_files import RankFiles

_PATIENCE_SECONDS = 3.0
_LOG_TAIL_BYTES = 1024**2


def _ask(record: Record, ranks: Iterable[int], topic: Topic, size: int = 0) -> dict[int, Any]:
    """Answers by rank. Hosts that do not answer are left out."""
    questions = [Ask(topic, rank, size) for rank in ranks]
    answers: dict[int, Any] = {}
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    with suppress(FileNotFoundError):
        ticket = Ticket.decode((record.folder / TICKET_FILE).read_text())
        with ticket.connect(LOOPBACK) as line:
            for question in questions:
                line.send_string(codec.encode(question))
            while len(answers) < len(questions) and time.monotonic() < give_up_at:
                if line.poll(100):
                    message: Answer = codec.decode(line.recv(), Answer)
                    answers[message.rank] = message.answer
                elif record.ending():
                    break
    return answers


def interrupt(record: Record, ranks: Iterable[int]) -> None:
    """By a signal, which code that holds the GIL may still check for."""
    _ask(record, ranks, Topic.INTERRUPT)


def read_stacks(record: Record, ranks: Iterable[int]) -> dict[int, str | None]:
    return _ask(record, ranks, Topic.STACK)


def read_usage(record: Record) -> dict[int, Usage]:
    """By rank. The CPU figure covers the time since anyone last asked."""
    leaders = [p.rank for p in record.state().placements if p.local_rank == 0]
    answers = _ask(record, leaders, Topic.USAGE).values()
    return {fields["rank"]: Usage(**fields) for answer in answers for fields in answer or ()}


def read_log(record: Record, rank: int, lines: int | None = None) -> str:
    """The last MiB, or the last `lines`, of a rank's log, under the path of the whole."""
    answer, here = None, RankFiles(record.folder, rank)
    if record.why_ended() is None:
        answer = _ask(record, [rank], Topic.LOG, _LOG_TAIL_BYTES).get(rank)
    text, skipped, path = answer or (*here.log_tail(_LOG_TAIL_BYTES), str(here.log))
    place = path if path == str(here.log) else f"{record.state().placements[rank].host}:{path}"
    tail = "\n".join(deque(text.removesuffix("\n").split("\n"), maxlen=lines))
    part = "the end of " if skipped or len(tail) + 1 < len(text) else ""
    return f"--- rank {rank}: {part}{place}\n{tail}"
