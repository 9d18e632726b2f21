"""Keeps the signal handlers that a cell sets from ending its worker."""

import os
import signal
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from hvdnb.internals.python import PYTHON
from hvdnb.worker import interrupts

Handler = Callable[[int, FrameType | None], Any]
_set_handler, _get_handler = signal.signal, signal.getsignal


class _Contained:
    """A handler whose error reaches the user's code, but never the worker's own."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self._pid = os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            if os.getpid() != self._pid:
                raise
            if interrupts.may_raise_in(frame):
                interrupts.raise_when_allowed(error)
            else:
                traceback.print_exc()


def _as_given(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Contained) else handler


class SignalHandlers:
    """Stands between cells and the `signal` module, in the worker but not in its children."""

    def __init__(self, on_interrupt: Handler) -> None:
        self._on_interrupt = on_interrupt
        self._pid = os.getpid()
        PYTHON.patch(signal, "signal", self._set)
        PYTHON.patch(signal, "getsignal", lambda number: _as_given(_get_handler(number)))
        self.restore_interrupt()

    def restore_interrupt(self) -> None:
        """As in a notebook, a cell's own handler of SIGINT lasts only for that cell."""
        _set_handler(signal.SIGINT, self._on_interrupt)

    def _set(self, signalnum: int, handler: Any) -> Any:
        if os.getpid() == self._pid:
            if signalnum == signal.SIGINT and handler == signal.SIG_DFL:
                handler = self._on_interrupt  # Ranks are freed by SIGINT, which would now kill.
            elif callable(handler):
                handler = _Contained(handler)
        return _as_given(_set_handler(signalnum, handler))
