"""The table of workers: a row for each rank, or with many ranks for each host."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from hvdnb.agent.usage import Usage
from hvdnb.client.tasks import Task
from hvdnb.config.values import format_indices, format_size, name_ranks
from hvdnb.placement.layout import Placement

_MOST_RANK_ROWS = 8
_MOST_ROWS = 16


class WorkerRow(NamedTuple):
    """One row of the workers' table."""

    cells: list[str]
    is_marked: bool


def worker_rows(
    placements: Sequence[Placement], task: Task, usage: Mapping[int, Usage], slow: Mapping[int, str]
) -> tuple[list[str], list[WorkerRow]]:
    """The header and the rows. `slow` says what to call each rank that holds the others up."""
    groups: dict[object, list[Placement]] = {}
    for placement in placements:
        key = placement.rank if len(placements) <= _MOST_RANK_ROWS else placement.host
        groups.setdefault(key, []).append(placement)
    chosen = list(groups.values())
    if len(chosen) > _MOST_ROWS:  # The hosts that matter keep a row, and the others share one.
        chosen.sort(key=lambda group: not any(p.rank in slow for p in group))
        rest = [placement for group in chosen[_MOST_ROWS - 1 :] for placement in group]
        chosen = [*sorted(chosen[: _MOST_ROWS - 1], key=lambda group: group[0].rank), rest]
    has_gpus = any(placement.gpu for placement in placements)
    header = ["rank", "host", "GPU" if has_gpus else "cores"]
    header += ["step", "input", "waiting", "CPU", "memory"]
    rows = [_row(group, task, usage, slow, has_gpus) for group in chosen]
    if has_gpus:
        header += ["GPU use", "GPU memory"]
    return [*header, ""], rows


def _row(
    group: Sequence[Placement],
    task: Task,
    usage: Mapping[int, Usage],
    slow: Mapping[int, str],
    has_gpus: bool,
) -> WorkerRow:
    ranks, hosts = [p.rank for p in group], {p.host for p in group}
    reports = [task.reports[rank] for rank in ranks if rank in task.reports]
    timed = [report for report in reports if report.step_seconds]
    used = [(p, usage[p.rank]) for p in group if p.rank in usage]
    if len(hosts) > 1:
        devices = ""
    elif has_gpus:
        devices = group[0].gpu or "" if len(group) == 1 else f"{len(group)} GPUs"
    else:
        devices = format_indices({cpu for placement in group for cpu in placement.cpus})
    cells = [
        format_indices(ranks),
        group[0].host if len(hosts) == 1 else f"{len(hosts)} more hosts",
        devices,
        _milliseconds(max(report.step_seconds or 0 for report in timed)) if timed else "",
        _percent(report.input for report in timed),
        _percent(report.waiting for report in timed),
        _percent(None if u.cpu is None else u.cpu / p.threads for p, u in used),
        _bytes(u.memory for _, u in used),
    ]
    if has_gpus:
        cells += [_percent(u.gpu for _, u in used), _bytes(u.gpu_memory for _, u in used)]
    marked = [rank for rank in ranks if rank in slow]
    mark = slow[marked[0]] if marked else ""
    if marked and len(group) > 1:
        mark += f": {name_ranks(marked)}"
    return WorkerRow([*cells, mark], bool(marked))


def _milliseconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def _percent(values: Iterable[float | None]) -> str:
    known = [value for value in values if value is not None]
    return f"{fmean(known):.0%}" if known else ""


def _bytes(values: Iterable[int | None]) -> str:
    return format_size(total) if (total := sum(filter(None, values))) else ""
