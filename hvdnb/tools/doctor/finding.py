"""The outcome of a check."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

Status = Literal["ok", "warning", "problem"]


@dataclass(frozen=True)
class Finding:
    """The verdict of one check."""

    check: str
    status: Status
    detail: str
    remedy: str | None = None
    hosts: tuple[str, ...] = ()
    figures: dict[str, float] = field(default_factory=dict, compare=False)


def merge(findings: Iterable[Finding]) -> list[Finding]:
    """Joins findings that differ only in their hosts, and keeps those of a check together."""
    checks: dict[str, dict[Finding, list[str]]] = {}
    for finding in findings:
        alike = checks.setdefault(finding.check, {})
        alike.setdefault(replace(finding, hosts=()), []).extend(finding.hosts)
    return [
        replace(finding, hosts=tuple(dict.fromkeys(hosts)))
        for alike in checks.values()
        for finding, hosts in alike.items()
    ]


def name_hosts(hosts: Iterable[str], most: int = 4) -> str:
    names = list(hosts)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
