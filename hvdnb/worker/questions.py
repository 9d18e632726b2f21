"""Lets a job's code ask the notebook something and wait: `input()`, the debugger, Optuna."""

import builtins
import getpass
import os
import queue
import threading
import time
from dataclasses import replace
from typing import Any

from hvdnb.internals.python import PYTHON
from hvdnb.protocol.events import Asking
from hvdnb.worker.context import worker

_POLL_SECONDS = 0.05
# For a notebook that has attached meanwhile.
_REPEAT_SECONDS = 2.0
NOBODY_ANSWERS = "nobody can answer in a background cell, a sweep, a batch job or under nbclient"


class Questions:
    """Only the main thread asks, so there is one question at a time."""

    def __init__(self) -> None:
        # Of the current job: whether a person may be there.
        self.has_audience = False
        self._serial = 0
        self._pid = os.getpid()
        self._answers: queue.SimpleQueue[tuple[int, str | None]] = queue.SimpleQueue()

    @property
    def is_main_thread(self) -> bool:
        return os.getpid() == self._pid and threading.current_thread() is threading.main_thread()

    def ask(self, question: Asking) -> str | None:
        """None if nobody can answer. Raises KeyboardInterrupt if the job is broken off."""
        self._serial += 1
        job, repeat_at = worker().supervisor.job, 0.0
        while not (job.interrupts or job.released):
            if time.monotonic() > repeat_at:
                repeat_at = time.monotonic() + _REPEAT_SECONDS
                worker().send_output()
                worker().publish(replace(question, serial=self._serial))
            try:
                serial, text = self._answers.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if serial == self._serial:
                self.has_audience &= text is not None
                return text
        job.got_keyboard_interrupt = True
        raise KeyboardInterrupt

    def hear(self, serial: int, text: str | None) -> None:
        self._answers.put((serial, text))

    def install(self) -> None:
        def read_line(prompt: Any = "") -> str:
            return self._read(Asking("input", str(prompt)))

        def read_password(prompt: str = "Password: ", *_: Any, **__: Any) -> str:
            return self._read(Asking("password", str(prompt)))

        PYTHON.patch(builtins, "input", read_line)
        PYTHON.patch(getpass, "getpass", read_password)

    def _read(self, question: Asking) -> str:
        if not self.is_main_thread:
            raise EOFError("On a worker, input() works only in the main thread.")
        if not self.has_audience or (text := self.ask(question)) is None:
            raise EOFError(f"input() cannot wait, since {NOBODY_ANSWERS}. Use a variable instead.")
        return text
