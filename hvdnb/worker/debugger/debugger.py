"""Keeps a rank's last error, and stops the rank there or at a breakpoint."""

import gc
import os
import pdb
import sys
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from hvdnb.internals.python import PYTHON
from hvdnb.protocol.requests import KeptError
from hvdnb.worker import stacks
from hvdnb.worker.context import note, worker
from hvdnb.worker.debugger.session import Session, is_users, place_of
from hvdnb.worker.questions import NOBODY_ANSWERS, Questions

_LONGEST_VALUE = 2000


@dataclass(frozen=True)
class _Kept:
    error: BaseException
    description: KeptError
    # Those of a sweep's trial, which have left the namespace.
    variables: dict[str, Any]


class Debugger:
    """An error's frames hold all their variables, so they are kept only until the next cell."""

    def __init__(self, questions: Questions) -> None:
        self._questions = questions
        self._kept: _Kept | None = None
        self._session: Session | None = None
        self._is_post_mortem = False

    @property
    def last_error(self) -> KeptError:
        return self._kept.description if self._kept else KeptError()

    @property
    def variables_of_error(self) -> dict[str, Any]:
        return self._kept.variables if self._kept else {}

    def install(self) -> None:
        PYTHON.patch(pdb, "set_trace", self._set_trace)
        if not os.environ.get("PYTHONBREAKPOINT", "").startswith("0"):
            PYTHON.patch(sys, "breakpointhook", self._set_trace)

    def keep(self, error: BaseException, follows_on: bool, variables: Mapping[str, Any]) -> None:
        if any(is_users(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
            description = KeptError(stacks.summary(error), follows_on, time.time())
            self._kept = _Kept(error, description, dict(variables))

    def forget_error(self) -> None:
        if self._kept:
            self._kept = None
            gc.collect()  # Frames and their errors refer to each other.

    def post_mortem(self) -> None:
        if self._kept:
            self._session, self._is_post_mortem = Session(self._questions), True
            self._session.reset()
            self._session.interaction(None, self._kept.error.__traceback__)

    def end_job(self) -> None:
        if self._session:
            self._session.end()
        self._session, self._is_post_mortem = None, False

    def evaluate(self, expression: str, place: str, namespace: dict[str, Any]) -> str:
        """In this rank's frame of that function, or else in the user's innermost."""
        frames = [frame for frame in self._frames() if is_users(frame) or place_of(frame) == place]
        frame = next((each for each in frames[::-1] if place_of(each) == place), None)
        is_elsewhere = frame is None
        frame = frame or (frames[-1] if frames else None)
        if frame:
            namespace = frame.f_globals | dict(self._locals_of(frame))
        try:
            text = repr(eval(expression, namespace))
        except BaseException as error:
            text = stacks.summary(error)
            if is_elsewhere and isinstance(error, NameError):
                text += " (this rank is not at that place)"
        return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"

    def _frames(self) -> list[FrameType]:
        if self._is_post_mortem and self._kept:
            return [frame for frame, _ in traceback.walk_tb(self._kept.error.__traceback__)]
        return stacks.main_frames()[::-1]

    def _locals_of(self, frame: FrameType) -> Mapping[str, Any]:
        # Before Python 3.13, reading f_locals undoes what was assigned at the prompt.
        state = vars(self._session) if self._session else {}
        if state.get("curframe") is frame and "curframe_locals" in state:
            return state["curframe_locals"]
        with stacks.no_garbage_collection():
            return frame.f_locals

    def _set_trace(self, *_: Any, **__: Any) -> None:
        if not self._questions.is_main_thread:
            note("breakpoint() is skipped, since it is not in the worker's main thread.")
            return
        if not self._questions.has_audience:
            note(f"breakpoint() is skipped, since {NOBODY_ANSWERS}.")
            return
        if self._is_post_mortem:
            return
        caller = sys._getframe(1)
        caller = next((each for each, _ in traceback.walk_stack(caller) if is_users(each)), caller)
        worker().send_output()
        self._session = self._session or Session(self._questions)
        self._session.has_stopped = False
        self._session.set_trace(caller)
