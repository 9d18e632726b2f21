"""Checks and normalises the values of start options, given as text or as Python values."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from hvdnb.config.values import parse_indices
from hvdnb.errors import UsageError, suggestion

_FEWEST_PORTS = 20


def parse_switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{value!r} is not a switch. Give true or false, without quotes.")
    return value


def parse_gpus(value: object) -> tuple[int, ...]:
    return () if str(value).lower() == "none" or value in ((), []) else parse_indices(value)


def parse_name(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", str(value)):
        raise UsageError(f"{value!r} is not a name. Use letters, digits, '.', '_' and '-'.")
    return str(value)


def parse_seed(value: object) -> int:
    # NumPy takes no other seeds.
    if not re.fullmatch(r"[0-9]{1,10}", str(value).strip()) or int(str(value)) >= 2**32:
        raise UsageError(f"{value!r} is not a seed. Give a whole number from 0 to {2**32 - 1}.")
    return int(str(value))


def parse_ports(value: Any) -> tuple[int, int]:
    text = "-".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    match = re.fullmatch(r"\s*([0-9]{1,5})\s*[-:]\s*([0-9]{1,5})\s*", text)
    first, last = (int(match[1]), int(match[2])) if match else (0, 0)
    if not 1024 <= first <= last <= 65535:
        raise UsageError(
            f"{value!r} is not a range of ports from 1024 to 65535. Write it like 40000-40100."
        )
    if last - first + 1 < _FEWEST_PORTS:
        raise UsageError(f"{value!r} is too narrow. Give {_FEWEST_PORTS} ports or more.")
    return first, last


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if value not in choices:
            raise UsageError(f"{value!r} is not known. {suggestion(str(value), choices)}")
        return str(value)

    return parse


def parse_text(value: object) -> str:
    if not isinstance(value, str | int) or not str(value).strip() or not str(value).isprintable():
        raise UsageError(f"{value!r} cannot be used. Give one line of text.")
    return str(value)


def parse_path(value: Any) -> str:
    # Links stay as they are: a virtual environment's python is one.
    return os.path.abspath(os.path.expanduser(parse_text(os.fspath(value))))


def parse_paths(value: Any) -> tuple[str, ...]:
    entries = [value] if isinstance(value, str | os.PathLike) else value
    return tuple(dict.fromkeys(map(parse_path, entries)))


def parse_program(value: Any) -> str:
    return parse_path(value) if "/" in os.fspath(value) else parse_text(os.fspath(value))


def parse_image(value: Any) -> str:
    return parse_text(value) if re.match(r"[a-z-]+://", str(value)) else parse_path(value)


def parse_mounts(value: Any) -> tuple[str, ...]:
    mounts = []
    for entry in [value] if isinstance(value, str | os.PathLike) else value:
        match = re.fullmatch(r"([^:]+)(?::(/[^:]*))?(:r[ow])?", parse_text(os.fspath(entry)))
        if not match:
            raise UsageError(f"{entry!r} is not a mount. Write SRC, SRC:/DST or SRC:/DST:ro.")
        source = parse_path(match[1])
        mounts.append(f"{source}:{match[2] or source}{match[3] or ''}")
    return tuple(dict.fromkeys(mounts))


def parse_arguments(value: Any) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(value) if isinstance(value, str) else map(str, value))
    except ValueError as error:
        raise UsageError(f"{value!r} cannot be split into arguments: {error}.") from None


def parse_environment(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [f"{name}={text}" for name, text in value.items()]
    settings = {}
    for entry in [value] if isinstance(value, str) else value:
        name, has_value, text = str(entry).partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise UsageError(f"{name!r} is not a variable's name. Write NAME or NAME=VALUE.")
        if not has_value and name not in os.environ:
            raise UsageError(f"{name} is not set here. Give its value: {name}=VALUE.")
        settings[name] = text if has_value else os.environ[name]
    return tuple(f"{name}={text}" for name, text in sorted(settings.items()))
