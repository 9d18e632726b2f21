"""Typed values as JSON. Decoding checks each field against its annotation."""

import json
from typing import Any

import msgspec

# Raised when the messages or files between a cluster's processes change. All need the same.
PROTOCOL_VERSION = 3


def encode(value: object) -> str:
    # Unlike msgspec's own JSON, Python's takes the lone surrogates of undecodable file names.
    return json.dumps(msgspec.to_builtins(value))


def decode(text: str | bytes, kind: Any) -> Any:
    """`kind` is a class, or a union of tagged ones. Raises ValueError for anything else."""
    try:
        return msgspec.convert(json.loads(text), kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
