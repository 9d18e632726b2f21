"""What a cluster's row says of its latest cell, and the lines that it offers to run."""

import shlex
from itertools import islice, takewhile

from hvdnb.client.owner import Owner
from hvdnb.client.recovery.store import Store
from hvdnb.client.registry import Record
from hvdnb.journal.run import Run
from hvdnb.journal.store import Journal
from hvdnb.jupyter.server.model import Shortcut

# Other notebooks of the folder write to the same journal, and this is read at every poll.
_MOST_READ = 20
_ENDS = {
    "finished": "has finished",
    "failed": "has failed",
    "stopped": "was stopped",
    "lost": "lost its workers",
    "unknown": "was not seen to end",
}


def latest_run(record: Record, owner: Owner | None) -> Run | None:
    if not (owner and owner.folder):
        return None
    runs = islice(Journal.of(owner.folder).latest_first([]), _MOST_READ)
    since_start = takewhile(lambda run: run.started >= record.started, runs)
    return next((run for run in since_start if run.cluster == record.name), None)


def describe(run: Run | None) -> str:
    if run is None:
        return ""
    if run.status != "running":
        return f"The last cell {_ENDS[run.status]}."
    return run.tasks[-1].summary if run.tasks else ""


def is_detached(record: Record, owner: Owner | None) -> bool:
    is_left = owner is None or not owner.process.is_alive()
    return record.spec.keep and record.is_here and is_left and not record.ending()


def shortcuts(record: Record, owner: Owner | None, run: Run | None) -> list[Shortcut]:
    is_loaded = owner is not None and owner.process.is_alive()
    magic = "%hvd" if is_loaded else "%load_ext hvdnb\n%hvd"
    offered = []
    if is_detached(record, owner):
        offered.append(Shortcut("Attach", f"{magic} attach {shlex.quote(record.name)}"))
    if record.is_here and record.ending() and Store(record.folder).exists():
        offered.append(Shortcut("Recover", f"{magic} recover"))
    if run and run.status != "running":
        offered.append(Shortcut("Show result", f"{magic} show {run.id}"))
    return offered
