"""The occasions on which the notebook saves the variables. After a death, the coordinator does."""

import sys
from contextlib import suppress

from hvdnb.client.recovery.collection import collect
from hvdnb.client.recovery.store import Store
from hvdnb.client.registry import Record
from hvdnb.errors import UsageError
from hvdnb.protocol.rescue import LIMIT_VARIABLE, rescue_limit

# Native code that holds the GIL has had the interrupt's whole deadline to answer.
_STUCK_SECONDS = 2.0


def save_for_resize(record: Record) -> None:
    """From workers that are well, and stay so if this fails."""
    if not (limit := rescue_limit(record.spec.environment)):
        raise UsageError(f"{LIMIT_VARIABLE} is 0, so no variables can be carried over.")
    if obstacle := collect(record.folder, limit, halts=False).obstacle():
        Store(record.folder).remove()
        raise UsageError(
            f"{obstacle} The workers are unchanged. Delete large variables, or free some disk "
            "space."
        )


def save_before_replacement(record: Record, is_busy: bool) -> None:
    """For a start line with other options."""
    if not (limit := rescue_limit(record.spec.environment)):
        print(f"Stopping {record.name}, whose variables are lost ({LIMIT_VARIABLE} is 0).")
        return
    print(
        f"Stopping {record.name}. Its variables are saved first, for `%hvd recover`. "
        "`%hvd resize N` changes the number of workers and keeps them.",
        flush=True,
    )
    contents = collect(record.folder, limit, halts=is_busy)
    if obstacle := contents.obstacle():
        print(f"hvdnb: {obstacle}", file=sys.stderr)
    if not any(saved.variables for saved in contents.ranks.values()):
        Store(record.folder).remove()


def save_from_stuck_workers(record: Record) -> None:
    """As much as can be had, since they have to be replaced in any case."""
    if limit := rescue_limit(record.spec.environment):
        with suppress(OSError):
            collect(record.folder, limit, halts=True, patience=_STUCK_SECONDS)
