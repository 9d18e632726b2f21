"""Interrupts whichever cell runs on a cluster, without its notebook's help or turn."""

import time

from hvdnb.client import agents
from hvdnb.client.connection import Connection
from hvdnb.client.deadline import OUTSIDE_SIGNAL_SECONDS
from hvdnb.client.registry import Record
from hvdnb.config.values import name_ranks
from hvdnb.errors import ClusterError
from hvdnb.protocol.requests import Hello, Interrupt

_CONNECT_SECONDS = 8.0
_WAIT_SECONDS = 8.0


def interrupt(record: Record) -> None:
    """Returns when the cell has ended. Unlike a notebook, this never restarts stuck workers."""
    try:
        connection = Connection(record, lambda _: None, _CONNECT_SECONDS)
    except ClusterError:
        if record.why_ended():
            raise
        # Code that holds the GIL answers no greeting, yet may still check for signals.
        agents.interrupt(record, _busy_ranks(record))
        time.sleep(OUTSIDE_SIGNAL_SECONDS)
        stuck = _busy_ranks(record)
    else:
        try:
            stuck = _break_off(connection)
        finally:
            connection.close()
    if stuck:
        raise ClusterError(
            f"The cell has not stopped yet on {name_ranks(stuck)}. Wait for the current call to "
            "return, or restart the workers, which loses their variables."
        )


def _busy_ranks(record: Record) -> list[int]:
    return [rank for rank, usage in agents.read_usage(record).items() if usage.busy]


def _break_off(connection: Connection) -> list[int]:
    """Returns the ranks that are still in the job."""
    jobs = {info.job for info in connection.workers if info.job}  # A sweep has several.
    if not jobs:
        return []
    first = min(jobs)
    for info in connection.workers:
        connection.send([info.rank], Interrupt(info.job or first))
    began, has_signalled = time.monotonic(), False
    while True:
        time.sleep(0.2)
        answers = dict(enumerate(connection.ask_all(Hello(), 1.0)))
        stuck = [rank for rank, info in answers.items() if not info or info.job in jobs]
        elapsed = time.monotonic() - began
        if not stuck or elapsed > _WAIT_SECONDS:
            return stuck
        if elapsed > OUTSIDE_SIGNAL_SECONDS and not has_signalled:
            has_signalled = True
            agents.interrupt(connection.record, stuck)
