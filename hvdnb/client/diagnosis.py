"""Puts what went wrong on the ranks into one message, with the first cause alone."""

from collections.abc import Container, Mapping
from typing import TypeVar

from hvdnb.client.job_report import JobReport
from hvdnb.config.values import name_ranks
from hvdnb.errors import CellError, Interrupted, UsageError

Text = TypeVar("Text")


def group_ranks(by_rank: Mapping[int, Text]) -> dict[Text, list[int]]:
    groups: dict[Text, list[int]] = {}
    for rank in sorted(by_rank):
        groups.setdefault(by_rank[rank], []).append(rank)
    return groups


def diagnose(job: JobReport, notebook_names: Container[str] = ()) -> BaseException | None:
    causes = {rank: failure for rank, failure in job.failures.items() if not failure.follow_on}
    if job.stalls:
        return _stall(job)
    if job.was_interrupted and not causes:
        lost = job.unresponsive or job.loss
        return Interrupted("Stopped." if lost else "Stopped; the workers keep their variables.")
    causes = causes or job.failures
    if not causes:
        return None
    groups = group_ranks({rank: failure.report for rank, failure in causes.items()})
    first = next(iter(groups))
    if len(groups) == 1 and all(failure.is_bare_usage_error for failure in causes.values()):
        return UsageError(f"{name_ranks(causes)}: {first.removeprefix('UsageError: ')}")
    message = "\n\n".join(f"{name_ranks(ranks)} failed:\n{text}" for text, ranks in groups.items())
    for name in sorted({failure.undefined_name or "" for failure in causes.values()}):
        if name in notebook_names:
            message += (
                f"\n{name} is defined in the notebook, not on the workers. "
                f"Send it with `%%hvd -i {name}` or `%hvd push {name}`."
            )
    return CellError(message, sorted(causes))


def _stall(job: JobReport) -> CellError:
    lines = ["The ranks are out of step, and none can go on."]
    left_out = [rank for rank in job.stalls if rank not in job.ranks]
    if left_out:
        lines.append(f"{name_ranks(left_out)}: finished (not among the cell's ranks)")
    places = {rank: place for rank, place in job.stalls.items() if rank in job.ranks}
    for place, ranks in group_ranks(places).items():
        state = "finished" if place is None else f"waiting at\n{place}"
        lines.append(f"{name_ranks(ranks)}: {state}")
    lines.append(
        "Every rank must make the same collective calls, in the same order, so keep them out of "
        f"`if hvd.rank() == 0`. {job.stall_remedy}"
    )
    waiting = [rank for rank in sorted(places) if places[rank] is not None]
    advice = " The workers keep their variables."
    return CellError("\n".join(lines), waiting, notebook_advice=advice)


def drift_warnings(job: JobReport) -> list[str]:
    """Ranks that trained the same number of models are taken to have trained replicas."""
    fitted = {rank: end.fitted for rank, end in job.finished.items() if rank in job.ranks}
    if len({len(models) for models in fitted.values()}) != 1:
        return []
    warnings = []
    for replicas in zip(*fitted.values(), strict=True):
        groups = group_ranks({rank: r.digest for rank, r in zip(fitted, replicas, strict=True)})
        name, _, cause, remark_if_equal = replicas[0]
        if len(groups) == 1 and len(replicas) > 1 and remark_if_equal:
            warnings.append(f"hvdnb: {remark_if_equal}")
        elif len(groups) > 1:
            warnings.append(
                f"hvdnb: the replicas of {name!r} have drifted apart: "
                f"{' / '.join(map(name_ranks, groups.values()))} hold different weights. {cause} "
                "If they are meant to differ, add --no-drift-check to the cell or to %hvd start."
            )
    return list(dict.fromkeys(warnings))
