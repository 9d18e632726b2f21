"""Numbers, ranges, sizes and durations, as people type and read them."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from hvdnb.errors import UsageError

_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "b", "ib")
}
_LARGEST_INDEX = 1_000_000


def parse_count(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value).strip()) or int(str(value)) < 1:
        raise UsageError(f"{value!r} is not a count. Give a whole number, 1 or more.")
    return int(str(value))


def parse_indices(value: object) -> tuple[int, ...]:
    """Sorted numbers from `0,2-3`, from one number or from a sequence of them."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        value = ",".join(map(str, value))
    indices: set[int] = set()
    for part in str(value).split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last <= _LARGEST_INDEX:
            raise UsageError(f"{value!r} is not a list of numbers. Write it like 0,2-3.")
        indices.update(range(first, last + 1))
    return tuple(sorted(indices))


def format_indices(indices: Iterable[int]) -> str:
    parts = []
    for _, pairs in groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0]):
        run = [index for _, index in pairs]
        parts.append(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}")
    return ",".join(parts)


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {format_indices(ranks)}"


def count_of(count: int, noun: str) -> str:
    """Such as "1 worker" or "1,024 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _quantity(value: object, units: dict[str, int]) -> float | None:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*([a-z]*)", str(value).strip().lower())
    return float(match[1]) * units[match[2]] if match and match[2] in units else None


def parse_duration(value: object) -> float:
    seconds = _quantity(value, _SECONDS)
    if not seconds:
        raise UsageError(f"{value!r} is not a duration. Write it like 90s, 30m or 2h.")
    return seconds


def parse_size(value: object) -> int:
    size = _quantity(value, _BYTES)
    # A small bare number is far more likely to mean megabytes than bytes.
    if size is None or 0 < size < 1024:
        raise UsageError(f"{value!r} is not a size. Write it with a unit, like 128MB.")
    return int(size)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def format_duration(seconds: float) -> str:
    minutes = int(seconds // 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min" if minutes >= 2 else f"{max(0, seconds):.0f} s"


def format_table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)
    return "\n".join(lines)


def read_text(path: Path) -> str:
    """A file that someone typed or saved, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def part_of(count: int, rank: int, ranks: int) -> slice:
    """A rank's run of `count` rows. The first ranks get the rows that are left over."""
    base, extra = divmod(count, ranks)
    start = rank * base + min(rank, extra)
    return slice(start, start + base + (rank < extra))
