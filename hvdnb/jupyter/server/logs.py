"""The end of a cluster's logs, as plain text."""

import re

from hvdnb.client import agents
from hvdnb.client.redaction import redact
from hvdnb.client.registry import Record
from hvdnb.config.values import parse_count
from hvdnb.coordinator.state import LAUNCH_LOG
from hvdnb.errors import UsageError
from hvdnb.system.files import read_end

LAUNCHER = "launcher"
_MOST_CHARACTERS = 200_000
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def read_tail(record: Record, source: str, lines: str) -> str:
    """`source` is a rank's number, or `LAUNCHER`."""
    count = parse_count(lines)
    if not record.is_here:
        raise UsageError(f"{record.name} runs on {record.host}. Read its logs there.")
    ranks = [str(placement.rank) for placement in record.state().placements]
    if source == LAUNCHER:
        text = read_end(record.folder / LAUNCH_LOG, 2 * _MOST_CHARACTERS)[0]
    elif source in ranks:
        text = agents.read_log(record, int(source), count).partition("\n")[2]
    else:
        others = f", or a rank from 0 to {ranks[-1]}" if ranks else ""
        raise UsageError(f"There is no log {source!r}. Give {LAUNCHER}{others}.")
    # A progress bar overwrites its line.
    shown = [line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip("\n").split("\n")]
    return redact(_COLOURS.sub("", "\n".join(shown[-count:])), record)[-_MOST_CHARACTERS:]
