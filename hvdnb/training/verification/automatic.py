"""The verification that `fit`, `evaluate` and `predict` run by themselves."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from hvdnb.training.data.arrays import Batch
from hvdnb.training.data.feeds import Feed
from hvdnb.training.step.steps import cached
from hvdnb.training.verification import suspects
from hvdnb.training.verification.comparison import compare
from hvdnb.training.verification.report import Part, Result
from hvdnb.training.verification.samples import MOST_STEPS
from hvdnb.worker import exchange
from hvdnb.worker.context import note, worker


def verify(
    model: Any,
    part: Part,
    feed: Feed,
    batches: Iterator[Batch],
    wanted: bool | None,
    steps: int | None = None,
    class_weight: dict[int, float] | None = None,
) -> Iterator[Batch]:
    """A collective. Looks at the first of `batches`, and returns them all.

    `steps` is the most that will be taken.
    """
    if worker().size == 1:
        return batches
    done: set[Part] = cached(model, "verified", set)
    if wanted is None:
        wanted = part not in done and bool(suspects.everywhere(model, part))
    if not any(exchange.gather(bool(wanted))):
        return batches
    first = list(islice(batches, min(steps or MOST_STEPS, MOST_STEPS)))
    if any(exchange.gather(bool(first))):
        ends_early = steps is not None and (feed.endless or steps < (feed.steps or 0))
        last_step = [1] * worker().size if ends_early else feed.last_step
        _tell(model, compare(model, part, first, last_step, class_weight))
        done.add(part)
    return chain(first, batches)


def _tell(model: Any, result: Result) -> None:
    if result.differences:
        amounts = "; ".join(map(str, result.differences[:3]))
        note(
            f"the {result.part} of {model.name!r} differs from one process at the same global "
            f"batch. On a few rows: {amounts}. {result.cause} {result.remedy} "
            "verify=False skips this check."
        )
    elif result.obstacle:
        note(
            f"the {result.part} of {model.name!r} could not be verified: {result.obstacle}. "
            "verify=False skips this check."
        )
