"""Writes the ranks' recordings in Perfetto's Trace Event Format, and sums them up."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hvdnb.client.connection import Connection
from hvdnb.config.values import format_table
from hvdnb.errors import UsageError
from hvdnb.placement.layout import Placement
from hvdnb.protocol.requests import FetchTimeline, Timeline

_ROWS_SHOWN = 16
_ACTIVITIES, _PHASES = 1, 2
_MEASURED = ("input", "waiting", "communicating")


def check_destination(name: str) -> Path:
    """Before the cell runs, so that a typo does not cost the recording."""
    path = Path(name).expanduser().absolute()
    if not path.parent.is_dir():
        raise UsageError(f"--timeline: there is no folder {path.parent}. Create it first.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"--timeline: {name} cannot be written. Name a file in a folder of yours.")
    if path.exists() and path.stat().st_size and not _is_timeline(path):
        raise UsageError(f"--timeline: {name} exists and is no timeline. Choose another name.")
    return path


def _is_timeline(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"traceEvents"' in file.read(32)


def save(connection: Connection, ranks: Sequence[int], path: Path) -> str:
    """Returns the summary."""
    replies = [connection.result(future) for future in connection.send(ranks, FetchTimeline())]
    recordings = [
        (connection.placements[r], reply) for r, reply in zip(ranks, replies, strict=True)
    ]
    events = (event for pair in recordings for event in _events(*pair))
    try:
        path.write_text('{"traceEvents": [\n' + ",\n".join(map(json.dumps, events)) + "\n]}\n")
        outcome = f"Open {path} in Perfetto (ui.perfetto.dev)."
    except OSError as error:
        outcome = f"{path} could not be written: {error.strerror}."
    return "\n".join([_summary(recordings), outcome])


def _events(place: Placement, recording: Timeline) -> Iterator[dict[str, Any]]:
    process = place.rank + 1  # Perfetto takes process 0 for the idle task.

    def label(kind: str, track: int, name: str) -> dict[str, Any]:
        tid = 2 * process + track
        return {"ph": "M", "name": kind, "pid": process, "tid": tid, "args": {"name": name}}

    def span(track: int, name: str, began: int, ended: int) -> dict[str, Any]:
        times = {"ts": began // 1000, "dur": ended // 1000 - began // 1000}
        return {"ph": "X", "name": name, "pid": process, "tid": 2 * process + track, **times}

    yield label("process_name", _ACTIVITIES, f"rank {place.rank} on {place.host}")
    yield label("thread_name", _ACTIVITIES, "activity")
    yield label("thread_name", _PHASES, "task")
    reached = 0
    for name, began, ended in recording.spans:
        if began > reached:
            yield span(_ACTIVITIES, "computing", reached, began)
        if ended > reached:  # Slices of one track must not overlap.
            yield span(_ACTIVITIES, name, max(began, reached), ended)
            reached = ended
    for phase in recording.phases:
        yield span(_PHASES, *phase)


def _computing(recording: Timeline) -> float:
    others = recording.input + recording.waiting + recording.communicating
    return max(0.0, recording.seconds - others)


def _summary(recordings: list[tuple[Placement, Timeline]]) -> str:
    busiest = sorted(recordings, key=lambda pair: -_computing(pair[1]) - pair[1].input)[
        :_ROWS_SHOWN
    ]
    rows: list[Sequence[object]] = [("rank", "host", "computing", *_MEASURED)]
    for place, each in sorted(busiest, key=lambda pair: pair[0].rank):
        parts = _computing(each), each.input, each.waiting, each.communicating
        shares = (f"{part:.2f} s ({part / each.seconds:.0%})" for part in parts)
        rows.append((place.rank, place.host, *shares))
    lines = [format_table(rows)]
    if len(recordings) > _ROWS_SHOWN:
        lines.append(f"These are the {_ROWS_SHOWN} of {len(recordings)} ranks that wait least.")
    if any(each.is_cut_short for _, each in recordings):
        lines.append("The file holds only the first part of the cell; the table covers all of it.")
    if not all(each.sees_collectives for _, each in recordings):
        lines.append(
            "This Horovod does not report its collectives, so they count as computing. "
            "`hvdnb setup --force` builds one that does."
        )
    return "\n".join(lines)
