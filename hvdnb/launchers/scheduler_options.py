"""The options that all batch schedulers take."""

import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hvdnb.config.option_values import parse_text
from hvdnb.config.options import Options, option
from hvdnb.config.values import parse_count, parse_duration
from hvdnb.errors import UsageError

if TYPE_CHECKING:
    from hvdnb.config.spec import ClusterSpec


def _parse_time_limit(value: object) -> str:
    """Slurm's forms, in which a bare number is minutes; and 30m or 2h."""
    if re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}|UNLIMITED|INFINITE", str(value), re.ASCII):
        return str(value)
    return str(math.ceil(parse_duration(value) / 60))


def _parse_modules(value: Any) -> tuple[str, ...]:
    entries = [value] if isinstance(value, str) else value
    return tuple(name for entry in entries for name in parse_text(entry).replace(",", " ").split())


@dataclass(frozen=True)
class SchedulerOptions(Options):
    """A job's size, length and account."""

    nodes: int | None = option(
        None, parse_count, "N", "number of nodes of the job", short="-N", is_common=True
    )
    time: str | None = option(
        None, _parse_time_limit, "1:30:00", "time limit of the job", is_common=True
    )
    account: str | None = option(None, parse_text, "NAME", "account that pays for the job")
    module: tuple[str, ...] = option(
        (), _parse_modules, "NAME", "module to load on the job's nodes", adds_up=True
    )

    @property
    def time_limit_seconds(self) -> int | None:
        if not self.time or not self.time[0].isdecimal():
            return None
        numbers = [int(number) for number in re.split("[-:]", self.time)]
        units: tuple[int, ...] = (60, 1)
        if "-" in self.time:
            units = (86400, 3600, 60, 1)
        elif len(numbers) == 3:
            units = (3600, 60, 1)
        return sum(number * unit for number, unit in zip(numbers, units, strict=False))


def check_size(spec: "ClusterSpec") -> None:
    if spec.nodes and spec.workers and spec.workers < spec.nodes:
        raise UsageError(
            f"-n {spec.workers} would leave some of the {spec.nodes} nodes empty. "
            "Raise -n, or lower -N."
        )


def nodes_needed(spec: "ClusterSpec", per_node: int | None) -> int | None:
    """None if the scheduler may spread the workers as it likes."""
    if spec.nodes or not (spec.workers and per_node):
        return spec.nodes
    return math.ceil(spec.workers / per_node)
