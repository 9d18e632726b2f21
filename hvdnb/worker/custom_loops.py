"""`hvdnb.progress`: the widget, and a clean stop, for loops that users write themselves."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

from hvdnb.errors import UsageError
from hvdnb.worker.context import training, worker
from hvdnb.worker.progress import Reporter

Item = TypeVar("Item")


class ProgressLoop(Generic[Item]):
    """An iterable that reports its steps to the widget."""

    def __init__(
        self, iterable: Iterable[Item], reporter: Reporter, batch_size: int | None
    ) -> None:
        self._iterable = iterable
        self._reporter = reporter
        self._batch_size = batch_size
        self._logs: dict[str, Any] = {}
        self._is_between_passes = False

    def log(self, metrics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Shows numbers and draws their curves. Tensors are read only when they are shown."""
        self._logs.update(metrics or {}, **more)
        if self._is_between_passes:  # Such as the epoch's validation.
            self._reporter.ends_on_a_batch = False
            self._reporter.report(self._logs, done=True, ends_epoch=True)

    def __iter__(self) -> Iterator[Item]:
        reporter, supervisor = self._reporter, worker().supervisor
        reporter.begin_epoch(reporter.epoch + 1)
        self._is_between_passes = False
        with training():
            try:
                for item in self._iterable:
                    supervisor.begin_loop_step()
                    yield item
                    reporter.step += 1
                    reporter.samples += self._batch_size or _rows(item)
                    # Reading a GPU's tensor would make every step wait for the GPU.
                    if reporter.due or not worker().has_gpus:
                        reporter.loss_watch.check(self._logs, reporter.epoch, reporter.step)
                    if reporter.due:
                        reporter.report(self._logs)
            except GeneratorExit:  # A break, or an error in the body.
                reporter.step += 1
                self._is_between_passes = True
                reporter.report(self._logs)
                raise
        self._is_between_passes = True
        reporter.ends_on_a_batch = bool(self._logs and reporter.samples and reporter.step > 1)
        reporter.report(self._logs, done=True, ends_epoch=True)


def progress(
    iterable: Iterable[Item],
    title: str = "loop",
    total: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
) -> ProgressLoop[Item]:
    """Wraps a loop's iterable. Each pass over it, or over the next from this line, is an epoch."""
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise UsageError(f"hvdnb.progress takes an iterable, such as range({iterable!r}).")
    if total is None:
        with suppress(TypeError):  # Also what a Dataset of unknown length raises.
            total = len(iterable)  # type: ignore[arg-type]
    caller = sys._getframe(1)
    place = caller.f_code.co_filename, caller.f_lasti, str(title)
    loops = worker().loops
    if place not in loops:
        loops[place] = Reporter(str(title), 1, total, epochs or 0)
    loops[place].steps = total or loops[place].steps
    return ProgressLoop(iterable, loops[place], batch_size)


def _rows(item: Any) -> int:
    """The length of a batch's first array, or 0 for anything else."""
    while isinstance(item, tuple | list | dict) and item:
        item = next(iter(item.values() if isinstance(item, dict) else item))
    shape = getattr(item, "shape", None)
    return int(shape[0] or 0) if shape is not None and len(shape) else 0
