"""`%hvd compare`"""

from collections.abc import Sequence

from IPython.display import display

from hvdnb.config.values import format_table
from hvdnb.journal import comparison
from hvdnb.journal.comparison import Entry
from hvdnb.journal.store import Journal
from hvdnb.journal.wording import as_number, telling_first
from hvdnb.jupyter.dashboard.overlay import Curves, colour, legend_table, overlaid
from hvdnb.jupyter.dashboard.picture import Picture, Section

_MOST_METRICS = 6


def compare(words: Sequence[str], draws: bool) -> None:
    ids = " ".join(words).replace(",", " ").split()
    entries = comparison.choose(Journal.here(), ids)
    show_together(entries, draws)
    if changes := comparison.source_changes(entries):
        print("\n".join(changes))


def show_together(entries: Sequence[Entry], draws: bool) -> None:
    rows = _table(entries)
    if not draws:
        print(format_table(rows))
        return
    colours = [colour(number) for number in range(len(entries))]
    curves = [Curves(e.id, own, *e.curves) for e, own in zip(entries, colours, strict=True)]
    if charts := overlaid(curves):
        display(Picture([Section("", charts)]))
    display({"text/html": legend_table(rows, colours), "text/plain": format_table(rows)}, raw=True)


def _table(entries: Sequence[Entry]) -> list[list[str]]:
    settings = comparison.differing_settings(entries)
    metrics = telling_first(name for entry in entries for name in entry.metrics)[:_MOST_METRICS]
    has_outcomes = any(entry.trial and entry.trial.outcome for entry in entries)
    rows = [["id", "status", *settings, *metrics, *(["result"] if has_outcomes else [])]]
    for entry in entries:
        own = entry.settings
        rows.append([entry.id, entry.status, *(own.get(name, "") for name in settings)])
        rows[-1] += [as_number(entry.metrics[m]) if m in entry.metrics else "" for m in metrics]
        if has_outcomes:
            rows[-1].append(entry.trial.outcome if entry.trial else "")
    return rows
