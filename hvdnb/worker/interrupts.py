"""Where in a rank's stack an interrupt may be raised: only beneath the user's code."""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from hvdnb.worker import context, stacks
from hvdnb.worker.agreement import UNINTERRUPTIBLE


def call_user_code(function: Callable[[], Any]) -> Any:
    """Marks the stack, as a cell's own frame does."""
    return function()


class _Postponed(threading.local):
    is_on = False
    due: BaseException | None = None


_postponed = _Postponed()


@contextmanager
def postponed() -> Iterator[None]:
    """An interrupt inside the block, or a signal handler's error, is raised at its end."""
    was_on, _postponed.is_on = _postponed.is_on, True
    try:
        yield
    finally:
        _postponed.is_on = was_on
        if (error := _postponed.due) and not was_on:
            _postponed.due = None
            raise error


def raise_when_allowed(error: BaseException) -> None:
    if not _postponed.is_on:
        raise error
    _postponed.due = _postponed.due or error


def is_uninterruptible(frame: FrameType | None) -> bool:
    return any(caller.f_code is UNINTERRUPTIBLE for caller, _ in _walk(frame))


def may_raise_in(frame: FrameType | None) -> bool:
    codes = [caller.f_code for caller, _ in _walk(frame)]
    is_users = any(
        c is call_user_code.__code__ or c.co_filename in stacks.CELL_NAMES for c in codes
    )
    return is_users and not is_uninterruptible(frame)


def raise_in_user_code(frame: FrameType | None) -> None:
    """For a handler of SIGINT. Returns if the main thread is elsewhere."""
    job = context.worker().supervisor.job
    if may_raise_in(frame) and not job.finishes_saving:
        job.got_keyboard_interrupt = True
        raise_when_allowed(KeyboardInterrupt())


def _walk(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_stack(frame)) if frame else []
