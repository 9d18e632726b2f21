"""Chooses the ranks for `%hvd debug`."""

from hvdnb.client.connection import Connection
from hvdnb.config.values import name_ranks
from hvdnb.errors import UsageError
from hvdnb.protocol.requests import LastError


def choose_ranks(connection: Connection, wanted: int | None) -> tuple[list[int], int]:
    """Those that have an error's frames, and the one to begin with. Prints that one's error."""
    replies = map(connection.result, connection.send(range(connection.size), LastError()))
    errors = {rank: error for rank, error in enumerate(replies) if error.summary}
    if not errors:
        raise UsageError(
            "There is no error to debug. The workers keep an error's frames only until the next "
            "%%hvd cell, so run the failing cell again."
        )
    if wanted is not None and wanted not in errors:
        raise UsageError(f"Rank {wanted} has raised no error. Choose from {name_ranks(errors)}.")
    first = min(errors, key=lambda rank: (errors[rank].follows_on, errors[rank].raised_at))
    rank = first if wanted is None else wanted
    said = "was stopped here" if errors[rank].follows_on else f"raised {errors[rank].summary}"
    print(f"Rank {rank} {said}")
    return list(errors), rank
