"""The last stages of breaking a job off, for ranks that their supervisors cannot free."""

import time

from hvdnb.client import agents
from hvdnb.client.connection import Connection
from hvdnb.config.values import name_ranks
from hvdnb.protocol.requests import Where

# By now the supervisors have had their turn at every rank that can hear them.
OUTSIDE_SIGNAL_SECONDS = 2.0
_WARN_SECONDS = 3.0
# A long step or an XLA compilation cannot be interrupted, but does end.
_TENSORFLOW_PATIENCE = 4


class Deadline:
    """Runs from a failure or an interrupt until the workers have to be replaced."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._began = time.monotonic()
        self._seconds = connection.record.spec.restart_after
        self._signalled = self._warned = False
        # Once the time is up: which ranks were not freed.
        self.missed = ""

    def check(self) -> str | None:
        """Takes the step that is due, and may return a notice for the user."""
        elapsed = time.monotonic() - self._began
        if elapsed >= self._seconds:
            ranks = self._name(self._busy())
            self.missed = f"{ranks} could not be interrupted within {self._seconds:g} s"
        elif elapsed >= OUTSIDE_SIGNAL_SECONDS and not self._signalled:
            self._signalled = True
            # Code that holds the GIL silences the supervisors, yet may still check for signals.
            agents.interrupt(self._connection.record, self._busy())
        elif elapsed >= _WARN_SECONDS and not self._warned:
            self._warned, busy = True, self._busy()
            if busy and all(busy.values()):
                self._seconds *= _TENSORFLOW_PATIENCE
            return (
                f"hvdnb: {self._name(busy)} cannot be interrupted yet. In "
                f"{self._seconds - elapsed:.0f} s the workers are restarted and their variables "
                "lost (see --restart-after)."
            )
        return None

    def _busy(self) -> dict[int, bool]:
        """For each rank that still runs, whether it is inside TensorFlow."""
        return {
            rank: bool(answer and answer.in_tensorflow)
            for rank, answer in enumerate(self._connection.ask_all(Where(), 0.3))
            if not answer or answer.busy
        }

    def _name(self, busy: dict[int, bool]) -> str:
        return name_ranks(busy or range(self._connection.size))
