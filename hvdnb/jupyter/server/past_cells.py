"""The sidebar's list of a folder's past cells."""

from itertools import islice
from pathlib import Path

from hvdnb.journal.store import Journal
from hvdnb.journal.wording import gist, main_results
from hvdnb.jupyter.server.model import PastCell

_MOST_LISTED, _MOST_READ = 30, 100


def with_results(folder: Path) -> list[PastCell]:
    """Those that `%hvd compare` has something to show of, the latest first."""
    runs = islice(Journal.of(str(folder.resolve())).latest_first([]), _MOST_READ)
    listed = islice((run for run in runs if run.trials or run.metrics), _MOST_LISTED)
    return [PastCell(run.id, run.status, gist(run.source), main_results(run)) for run in listed]
