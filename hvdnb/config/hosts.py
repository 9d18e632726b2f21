"""Lists of hosts, as people and schedulers write them."""

import re
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import NamedTuple

from hvdnb.config.values import parse_count, read_text
from hvdnb.errors import UsageError

_MOST_HOSTS = 100_000
_NAME = re.compile(r"(?:\w[\w.-]*@)?\w[\w.-]*", re.ASCII)
# Commas and spaces separate hosts, except inside brackets.
_ENTRY = re.compile(r"(?:\[[^\]]*\]|[^,\s])+")
_SLOT_KEYS = ("slots", "count", "cpu")
# These steer MPI's own placement and network choice, which hvdnb makes itself.
_IGNORED_KEYS = ("max_slots", "max-slots", "ifhn", "binding")


class Host(NamedTuple):
    """A machine that can take workers."""

    # As ssh takes it, so perhaps with a user's name.
    address: str
    # How many workers it takes.
    slots: int | None = None
    # How many tasks Slurm has set aside on it; a default, and no limit.
    tasks: int | None = None

    @property
    def name(self) -> str:
        return self.address.rpartition("@")[2]


def expand_nodes(text: str) -> list[str]:
    """Names from Slurm's notation, such as `a,b[001,004-005]`, with their order and padding."""
    names: list[str] = []
    for entry in _ENTRY.findall(text) or [""]:
        pieces = re.split(r"\[([^\]]*)\]", entry)
        choices = [_numbers(p, text) if i % 2 else [p] for i, p in enumerate(pieces)]
        for name in map("".join, product(*choices)):
            if not _NAME.fullmatch(name) or len(names) >= _MOST_HOSTS:
                raise _not_hosts(text)
            names.append(name)
    return names


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not match or not 0 <= int(match[2] or match[1]) - int(match[1]) < _MOST_HOSTS:
            raise _not_hosts(text)
        run = range(int(match[1]), int(match[2] or match[1]) + 1)
        numbers += [str(number).zfill(len(match[1])) for number in run]
    return numbers


def _not_hosts(text: str) -> UsageError:
    return UsageError(f"{text!r} does not name hosts. Write them like a,b or g[08-11].")


def expand_counts(text: str) -> list[int]:
    """Numbers from Slurm's notation, such as `2(x3),1`."""
    counts: list[int] = []
    for part in text.split(","):
        if not (match := re.fullmatch(r"([0-9]{1,9})(?:\(x([1-9][0-9]{0,4})\))?", part)):
            raise UsageError(f"{text!r} is not a list of task counts. Slurm writes 2(x3),1.")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def parse_hosts(value: object) -> tuple[Host, ...]:
    """From `a:2,b:2`, or from a sequence of such entries or of (name, slots) pairs."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        words = (e if isinstance(e, str) else ":".join(map(str, filter(None, e))) for e in value)
        value = ",".join(words)
    entries = _ENTRY.findall(re.sub(r"\s*:\s*", ":", str(value))) or [""]
    return _merged(host for entry in entries for host in _with_slots(entry))


def read_hostfile(path: Path) -> tuple[Host, ...]:
    """Lines are `a slots=2` (Open MPI, horovodrun), `a:2` (MPICH) or a bare name."""
    hosts: list[Host] = []
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        try:
            hosts += _hosts_of_line(re.sub(r"\s*([=:])\s*", r"\1", line.partition("#")[0]))
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
    if not hosts:
        raise UsageError(f"{path} names no host. Write one a line, like `node1 slots=2`.")
    return _merged(hosts)


def _hosts_of_line(line: str) -> list[Host]:
    if not line.strip():
        return []
    entry, *settings = re.sub(r":(?=[a-z]+=)", " ", line).split()
    for setting in settings:
        key, has_value, value = setting.partition("=")
        if has_value and key.lower() in _SLOT_KEYS:
            entry += f":{value}"
        elif not has_value or key.lower() not in _IGNORED_KEYS:
            raise UsageError(f"{setting!r} is not known. Write `node1 slots=2` or `node1:2`.")
    if len(_ENTRY.findall(entry)) > 1:  # In `a,2` the number is no host.
        raise UsageError(f"{entry!r} is not one host. Write one host a line, like `node1:2`.")
    return _with_slots(entry)


def _with_slots(entry: str) -> list[Host]:
    names, has_slots, slots = entry.partition(":")
    return [Host(name, parse_count(slots) if has_slots else None) for name in expand_nodes(names)]


def _merged(hosts: Iterable[Host]) -> tuple[Host, ...]:
    """A repeated name adds slots. Only a list of bare, distinct names leaves the counts open."""
    hosts = list(hosts)
    slots: dict[str, int] = {}
    for host in hosts:
        slots[host.address] = slots.get(host.address, 0) + (host.slots or 1)
    is_open = len(slots) == len(hosts) and not any(host.slots for host in hosts)
    return tuple(Host(address, None if is_open else count) for address, count in slots.items())
