"""How packed values lie in memory, and how large they may be."""

from collections.abc import Sequence

import psutil

from hvdnb.config.values import format_size
from hvdnb.errors import UsageError

TRANSFER_LIMIT = 16 * 1024**3
# Transfers go in pieces, which bounds the controller's memory and lets an interrupt in.
CHUNK = 8 * 1024**2
_READ_IT_THERE = "Save it to a file and read it on the other side, with a memory map or tf.data."


def split(buffer: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    """Where parts of these sizes lie in one buffer. Each starts on a 64-byte boundary."""
    parts, start = [], 0
    for size in sizes:
        parts.append(buffer[start : start + size])
        start += padded(size)
    return parts


def padded(size: int) -> int:
    return -(-size // 64) * 64


def check_memory(size: int, receiver: str) -> None:
    available = psutil.virtual_memory().available
    if size > available:
        raise UsageError(
            f"{receiver} would need {format_size(size)} of memory for this, and "
            f"{format_size(available)} is free. {_READ_IT_THERE}"
        )


def check_limit(size: int) -> None:
    if size > TRANSFER_LIMIT:
        raise UsageError(
            f"{format_size(size)} is over the limit of {format_size(TRANSFER_LIMIT)} for one "
            f"transfer. {_READ_IT_THERE}"
        )
