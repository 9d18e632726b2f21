"""`hvdnb.runs`"""

import sys
from datetime import datetime
from typing import Any

from msgspec.structs import asdict

from hvdnb.journal.run import Display, Line, Run
from hvdnb.journal.store import Journal, Unreadable


def runs() -> list[dict[str, Any]]:
    """The working folder's past `%%hvd` cells, the oldest first, for `pandas.DataFrame`."""
    skipped: list[Unreadable] = []
    records = [_record(run) for run in Journal.here().latest_first(skipped)]
    mention(skipped)
    return records[::-1]


def mention(skipped: list[Unreadable]) -> None:
    if skipped:
        more = f" {len(skipped) - 1} more cannot be read either." if skipped[1:] else ""
        print(f"hvdnb: {skipped[0]}{more}", file=sys.stderr)


def _record(run: Run) -> dict[str, Any]:
    return {
        "id": run.id,
        "started": datetime.fromtimestamp(run.started),
        "seconds": run.seconds,
        "status": run.status,
        "workers": len(run.ranks),
        "metrics": run.metrics,
        "curves": [task.curves for task in run.curved_tasks],
        "trials": [asdict(trial) for trial in run.trials],
        "source": run.source,
        "output": "".join(map(_as_text, run.output)),
        "error": run.error,
        "cluster": run.cluster,
        "options": run.options,
        "notebook": run.notebook,
    }


def _as_text(item: Line | Display) -> str:
    text = item.text if isinstance(item, Line) else item.data.get("text/plain", "")
    return f"{item.label}{text}\n"
