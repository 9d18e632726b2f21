"""`%hvd history` and `%hvd show`"""

import sys
import time
from contextlib import suppress
from itertools import groupby, islice

from IPython.display import display

from hvdnb.client.view import TextView
from hvdnb.config.values import count_of, format_duration, format_table
from hvdnb.errors import UsageError
from hvdnb.journal.comparison import entries_of, find_cell
from hvdnb.journal.records import mention
from hvdnb.journal.run import Line, Run
from hvdnb.journal.store import Journal, Unreadable
from hvdnb.journal.wording import gist, main_results
from hvdnb.jupyter import past_curves
from hvdnb.jupyter.compare import show_together
from hvdnb.jupyter.parsers import HISTORY_ROWS

_NOTHING_YET = "No %%hvd cell has run in this folder yet."
_OUTCOMES = {
    "running": "is still running",
    "finished": "has finished",
    "failed": "has failed",
    "stopped": "was stopped",
    "lost": "has lost its workers",
    "unknown": "has no known end, since its kernel ended or detached first",
}


def print_history(is_whole: bool) -> None:
    skipped: list[Unreadable] = []
    latest = Journal.here().latest_first(skipped)
    rows = [_row(run) for run in islice(latest, None if is_whole else HISTORY_ROWS)]
    has_more = next(latest, None) is not None
    mention(skipped)
    if not rows:
        print("No other cell is in this folder's journal." if skipped else _NOTHING_YET)
        return
    header = ("id", "started", "took", "workers", "status", "metrics", "cell")
    print(format_table([header, *reversed(rows)]))
    if has_more:
        print("`%hvd history --all` lists the earlier ones too.")


def show(id: int | None, view: TextView, draws: bool) -> None:
    """A past error is printed and not raised, so that Run All goes on."""
    run = _find(id)
    print(
        f"Cell {run.id} {_OUTCOMES[run.status]} ({_when(run)}, {format_duration(run.seconds)} on "
        f"{count_of(len(run.ranks), 'worker')}): {gist(run.source)}",
        flush=True,
    )
    _show_output(run, view)
    text = "\n".join(task.summary for task in run.tasks)
    if text and draws:
        display({"text/html": past_curves.as_html(run.tasks), "text/plain": text}, raw=True)
        if picture := past_curves.as_picture(run.tasks):
            display(picture)
    elif text:
        print(text, flush=True)
    if run.trials:
        show_together(entries_of(run), draws)
    if run.error:
        print(run.error, file=sys.stderr, flush=True)


def describe_last_cell(cluster: str, since: float) -> str:
    """Of a cluster that was started at that time. Empty if this folder's journal has none."""
    with suppress(UsageError):  # The workers can be used without a working folder.
        for run in Journal.here().latest_first([]):
            if run.started < since:
                break
            if run.cluster == cluster:
                outcome = _OUTCOMES[run.status]
                return f"Its last cell {outcome}; `%hvd show {run.id}` has the output."
    return ""


def _show_output(run: Run, view: TextView) -> None:
    for stream, items in groupby(run.output, lambda item: getattr(item, "stream", "stdout")):
        for item in items:
            if isinstance(item, Line):
                getattr(sys, stream).write(f"{item.label}{item.text}\n")
            else:
                content = {"data": item.data, "metadata": item.metadata, "transient": None}
                view.show_display(item.label, "display", content)
        getattr(sys, stream).flush()  # Each stream has its own buffer, which would mix the order.


def _find(id: int | None) -> Run:
    journal = Journal.here()
    if id is None:
        skipped: list[Unreadable] = []
        run = next(journal.latest_first(skipped), None)
        if not run:
            raise skipped[0] if skipped else UsageError(f"{_NOTHING_YET} Run one first.")
        mention(skipped)
        return run
    return find_cell(journal, id)


def _row(run: Run) -> tuple[object, ...]:
    took = format_duration(run.seconds)
    return run.id, _when(run), took, len(run.ranks), run.status, main_results(run), gist(run.source)


def _when(run: Run) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started))
