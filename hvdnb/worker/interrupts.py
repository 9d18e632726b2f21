"""Where in a rank's stack an interrupt may be raised: only beneath the user's code."""

import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from hvdnb.worker import context, stacks
from hvdnb.worker.agreement import UNINTERRUPTIBLE


def call_user_code(function: Callable[[], Any]) -> Any:
    """Marks the stack, as a cell's own frame does."""
    return function()


def is_uninterruptible(frame: FrameType | None) -> bool:
    return any(caller.f_code is UNINTERRUPTIBLE for caller, _ in _walk(frame))


def raise_in_user_code(frame: FrameType | None) -> None:
    """For a handler of SIGINT. Returns if the main thread is elsewhere."""
    codes = [caller.f_code for caller, _ in _walk(frame)]
    is_users = any(
        c is call_user_code.__code__ or c.co_filename in stacks.CELL_NAMES for c in codes
    )
    if is_users and not is_uninterruptible(frame):
        context.worker().supervisor.job.got_keyboard_interrupt = True
        raise KeyboardInterrupt


def _walk(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_stack(frame)) if frame else []
