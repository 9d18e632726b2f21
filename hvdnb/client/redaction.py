"""Takes keys and --env values out of text that others wrote, such as logs and errors."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields
from typing import Any

import msgspec

from hvdnb.client.registry import Record
from hvdnb.protocol.cluster_folder import KEY_FOLDER

HIDDEN = "[hidden]"
# Hiding every "1" or "true" would ruin a log, and protect nothing.
_SHORTEST_SECRET = 6
_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSW(OR)?D|KEY|CREDENTIAL)S?(_|$)", re.IGNORECASE)
# As in `--mpi-args "-x TOKEN=abc"`.
_SETTING = re.compile(r"(?<![\w-])([A-Z_][A-Z0-9_]*=)(.+)", re.DOTALL)


def redact(text: str, *records: Record) -> str:
    if not text:
        return text
    return hide(text, [secret for record in records for secret in _secrets(record)])


def hide(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(set(secrets), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    return text


def hide_within(value: Any, secrets: Iterable[str]) -> Any:
    """In all the texts of a JSON value, other than its keys."""
    if isinstance(value, dict):
        return {key: hide_within(each, secrets) for key, each in value.items()}
    if isinstance(value, list):
        return [hide_within(each, secrets) for each in value]
    return hide(value, secrets) if isinstance(value, str) else value


def secrets_of(record: Record) -> list[str]:
    """Also the values of variables that the launchers' own arguments set."""
    settings = (_SETTING.search(word) for words in _arguments(record).values() for word in words)
    return [*_secrets(record), *(setting[2] for setting in settings if setting)]


def secrets_of_process() -> list[str]:
    """The workers inherit these variables, or get them by `%env`."""
    names = filter(_SECRET_NAME.search, os.environ)
    return [line for name in names for line in os.environ[name].splitlines()]


def public_options(record: Record) -> dict[str, Any]:
    """The start options that were given, as JSON values, without the value of any variable."""
    spec = record.spec
    options = {
        field.name: msgspec.to_builtins(value)
        for field in fields(spec)
        if (value := getattr(spec, field.name)) != field.default
    }
    if spec.env:
        options["env"] = list(spec.environment)
    for name, words in _arguments(record).items():
        options[name] = [_SETTING.sub(rf"\1{HIDDEN}", word) for word in words]
    return options


def _arguments(record: Record) -> dict[str, tuple[str, ...]]:
    """The options that are passed on to other programs."""
    options = vars(record.spec).items()
    return {name: words for name, words in options if name.endswith("_args") and words}


def _secrets(record: Record) -> Iterator[str]:
    for value in record.spec.environment.values():
        yield from value.splitlines()  # The end of a log may hold only some of its lines.
    with suppress(OSError):  # The folder goes when the cluster ends.
        for file in (record.folder / KEY_FOLDER).glob("security/*.json"):
            with suppress(ValueError):
                entries = json.loads(file.read_text()).items()
                yield from (value for name, value in entries if "key" in name and value)
