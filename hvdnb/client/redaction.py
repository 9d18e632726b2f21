"""Takes keys and --env values out of text that others wrote, such as logs and errors."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress

from hvdnb.client.registry import Record
from hvdnb.protocol.cluster_folder import KEY_FOLDER

HIDDEN = "[hidden]"
# Hiding every "1" or "true" would ruin a log, and protect nothing.
_SHORTEST_SECRET = 6


def redact(text: str, *records: Record) -> str:
    if not text:
        return text
    return hide(text, [secret for record in records for secret in _secrets(record)])


def hide(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(set(secrets), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    return text


def _secrets(record: Record) -> Iterator[str]:
    for value in record.spec.environment.values():
        yield from value.splitlines()  # The end of a log may hold only some of its lines.
    with suppress(OSError):  # The folder goes when the cluster ends.
        for file in (record.folder / KEY_FOLDER).glob("security/*.json"):
            with suppress(ValueError):
                fields = json.loads(file.read_text()).items()
                yield from (value for name, value in fields if "key" in name and value)
