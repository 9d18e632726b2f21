"""Tells a user's interrupt from the one that Jupyter sends before it restarts or ends a kernel."""

import time

from IPython.core.getipython import get_ipython

from hvdnb.client.job import Job

# The request to shut down follows its interrupt within milliseconds.
_HOLD_SECONDS = 1.0


class KernelExit(Exception):
    """The kernel is about to end, and the job is to go on without it."""


class InterruptRelay:
    """Passes interrupts on to a job. For kept workers it holds the first one back for a moment."""

    def __init__(self, job: Job, is_kept: bool) -> None:
        self._job = job
        self._shell = get_ipython()
        self._holds = is_kept and hasattr(self._shell, "kernel")
        self._held_since: float | None = None

    @property
    def is_holding(self) -> bool:
        return self._holds and self._held_since is not None

    def hear(self) -> None:
        """Safe in a signal handler."""
        if self._holds and self._held_since is None:
            self._held_since = time.monotonic()
        else:
            self._holds = False
            self._job.interrupt()

    def check(self) -> None:
        if not self._holds or self._held_since is None:
            return
        if self._shell and self._shell.exit_now:
            raise KernelExit
        if time.monotonic() > self._held_since + _HOLD_SECONDS:
            self._holds = False
            self._job.interrupt()
