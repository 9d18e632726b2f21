"""The calls with which the notebook gives a new worker the variables of the old ones."""

import sys
from collections.abc import Sequence
from typing import Any

from hvdnb import serialization
from hvdnb.protocol.rescue import Digest
from hvdnb.worker import exchange
from hvdnb.worker.context import worker
from hvdnb.worker.rescue.digests import Survey

# The reasons, by name, for what could not be defined.
Failures = dict[str, str]


def _namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _reason(error: BaseException) -> str:
    return f"it could not be rebuilt ({type(error).__name__}: {error})"


def apply_settings(parts: Sequence[Any]) -> None:
    for setting in serialization.unpack(parts)["settings"] if parts else ():
        setting()


def define(groups: list[tuple[dict[str, str], list[Any]]], copies: bool) -> Failures:
    """Each group comes with the names that this rank is to have, and what to call them.

    With `copies`, no array keeps the memory of the whole transfer.
    """
    failures: Failures = {}
    for names, parts in groups:
        try:
            values = serialization.unpack([bytearray(p) for p in parts] if copies else parts)
        except Exception as error:
            failures |= dict.fromkeys(names.values(), _reason(error))
        else:
            _namespace().update({new: values[old] for old, new in names.items()})
    return failures


def has_digest(value: Any, digest: Digest | None) -> bool:
    return digest is not None and Survey(value, worker().backend.objects).digest == digest


def define_values(values: dict[str, Any], expected: dict[str, Digest]) -> Failures:
    """A value with an expected digest is the notebook's, which may have changed since."""
    failures: Failures = {}
    for name, value in values.items():
        if name in expected and not has_digest(value, expected[name]):
            failures[name] = "it has changed since the notebook sent it"
        else:
            _namespace()[name] = value
    return failures


def conclude(
    sources: dict[str, tuple[int, tuple[bool, ...]]],
    lists: dict[str, list[str]],
    scattered: list[str],
) -> None:
    """On all ranks. `sources` has, by name, the rank to copy from and which trainables to copy."""
    namespace, objects, done = _namespace(), worker().backend.objects, set()
    for name, (source, chosen) in sources.items():
        if not all(exchange.gather(name in namespace)):
            continue
        found = [value for value, _ in Survey(namespace[name], objects).trainables]
        if not all(exchange.gather(len(found) == len(chosen))):
            continue
        for value, is_chosen in zip(found, chosen, strict=True):
            if is_chosen and not all(exchange.gather(id(value) in done)):
                done.add(id(value))
                objects.make_equal(value, source)
    if census := worker().census:
        census.expect_changes(sources)
    for name, members in lists.items():
        if worker().rank == 0:
            namespace[name] = [namespace.pop(member, None) for member in members]
    worker().scattered.note(namespace, scattered)


def remember_lost(by_rank: list[Failures]) -> None:
    worker().lost = by_rank[worker().rank]
