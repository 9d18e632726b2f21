"""Looking at a cluster from outside: its layout, its ranks' stacks and their logs."""

import time
from concurrent.futures import wait

from hvdnb.client import agents, registry
from hvdnb.client.connection import Connection
from hvdnb.client.diagnosis import group_ranks
from hvdnb.client.runner import restart_advice
from hvdnb.config.values import count_of, format_duration, format_table, name_ranks
from hvdnb.coordinator.state import State
from hvdnb.placement.table import describe_placements
from hvdnb.protocol.requests import Complete, FlushLog, Where


def describe_job(state: State) -> str:
    """Where the scheduler's job stands, if there is one."""
    if state.stage or not state.job:
        return state.stage
    left = state.ends_at and format_duration(state.ends_at - time.time())
    return f"{state.job}, {left} left" if left else state.job


def status(connection: Connection, is_busy: bool) -> str:
    record, size = connection.record, connection.size
    if reason := record.why_ended():
        return f"{record.name} has ended. {reason}\n{restart_advice(record)}"
    state = record.state()
    facts = [count_of(size, "worker"), "busy" if is_busy else "ready"]
    facts += filter(None, [state.network and f"on {state.network}", describe_job(state)])
    notes = [*state.notes, *(note for info in connection.workers for note in info.notes)]
    table = describe_placements(connection.placements, record.spec)
    return "\n".join([f"{record.name}: {', '.join(facts)}", table, *dict.fromkeys(notes)])


def cluster_table() -> str:
    rows = [
        (
            record.name,
            "-" if record.ending() else len(record.state().placements) or "-",
            record.host,
            time.strftime("%Y-%m-%d %H:%M", time.localtime(record.started)),
            "until stopped" if record.spec.keep else "with its kernel",
            record.describe_hold() or describe_job(record.state()),
        )
        for record in [*registry.running(), *registry.holding()]
    ]
    has_jobs = any(row[-1] for row in rows)
    header = ("name", "workers", "host", "started", "lives", "job" if has_jobs else "")
    return format_table([header, *rows]) if rows else "No cluster of yours is running."


def stacks(connection: Connection) -> str:
    answers = dict(enumerate(connection.ask_all(Where(), 1.0)))
    silent = [rank for rank, answer in answers.items() if not answer]
    outside = agents.read_stacks(connection.record, silent)
    by_rank = {rank: a.stack if a else outside.get(rank) for rank, a in answers.items()}
    return "\n".join(
        f"{name_ranks(group)}:\n{stack or '  (the host does not answer)'}"
        for stack, group in group_ranks(by_rank).items()
    )


def names_starting_with(connection: Connection, text: str) -> list[str]:
    """On rank 0. A key press does not wait for a busy worker."""
    (future,) = connection.send([0], Complete(text))
    return connection.result(future).names if wait([future], 1.0).done else []


def defined_names(connection: Connection) -> set[str]:
    """On rank 0, however long it takes to answer."""
    (future,) = connection.send([0], Complete(""))
    return set(connection.result(future).names)


def log(connection: Connection, rank: int, lines: int | None) -> str:
    if connection.record.why_ended() is None:
        connection.ask_all(FlushLog(), 0.5)
    else:  # The other hosts hand their logs in as they leave.
        connection.record.await_end()
    return agents.read_log(connection.record, rank, lines)
