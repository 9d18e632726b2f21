"""The last stages of breaking a job off, for ranks that their supervisors cannot free."""

import time
from collections.abc import Sequence

from hvdnb.client import agents
from hvdnb.client.connection import Connection
from hvdnb.config.batch_mode import BATCH_VARIABLE
from hvdnb.config.values import name_ranks
from hvdnb.protocol.requests import Stack, Where

# By now the supervisors have had their turn at every rank that can hear them.
OUTSIDE_SIGNAL_SECONDS = 2.0
_WARN_SECONDS = 3.0
# A long step or an XLA compilation cannot be interrupted, but does end.
_TENSORFLOW_PATIENCE = 4
# On a crowded link an answer queues behind the transfer.
_ANSWER_SECONDS, _LAST_ANSWER_SECONDS = 0.3, 2.0
_SAMPLE_SECONDS = 0.5
# In that time. It is more than the heartbeats make, and less than 1 Mbit/s.
_LEAST_BYTES = 32 * 1024
_SAVING_NOTICE = "hvdnb: the fit stops with a checkpoint. Interrupt again to do without it."
_TRANSFER_NOTICE = "hvdnb: a transfer between the hosts is under way. The cell ends after it."


class Deadline:
    """Runs from a failure or an interrupt until the workers have to be replaced."""

    def __init__(self, connection: Connection, ranks: Sequence[int] | None = None) -> None:
        self._connection = connection
        self._ranks = ranks or range(connection.size)
        self._began = time.monotonic()
        self._seconds = connection.record.spec.restart_after
        self._signalled = self._warned = False
        self._said = ""
        # Once the time is up: which ranks were not freed.
        self.missed = ""

    def check(self) -> str | None:
        """Takes the step that is due, and may return a notice for the user."""
        elapsed = time.monotonic() - self._began
        is_up = elapsed >= self._seconds
        if elapsed >= OUTSIDE_SIGNAL_SECONDS and not (self._signalled or is_up):
            self._signalled = True
            # Code that holds the GIL silences the supervisors, yet may still check for signals.
            agents.interrupt(self._connection.record, self._busy(self._ask(_ANSWER_SECONDS)))
        elif is_up or (elapsed >= _WARN_SECONDS and not self._warned):
            answers = self._ask(_LAST_ANSWER_SECONDS if is_up else _ANSWER_SECONDS)
            if any(answer and answer.is_saving for answer in answers):
                return self._begin_again(_SAVING_NOTICE)
            if self._is_transferring(answers):
                return self._begin_again(_TRANSFER_NOTICE)
            if not is_up:
                return self._warn(self._busy(answers), elapsed)
            ranks = self._name(self._busy(answers))
            self.missed = f"{ranks} could not be interrupted within {self._seconds:g} s"
        return None

    def _begin_again(self, notice: str) -> str | None:
        self._began, said, self._said = time.monotonic(), self._said, notice
        return None if notice == said else notice

    def _warn(self, busy: dict[int, bool], elapsed: float) -> str:
        self._warned = True
        if busy and all(busy.values()):
            self._seconds *= _TENSORFLOW_PATIENCE
        outcome = "restarted, with the variables that can be rescued"
        if BATCH_VARIABLE in self._connection.record.spec.environment:
            outcome = "ended"
        return (
            f"hvdnb: {self._name(busy)} cannot be interrupted yet. In "
            f"{self._seconds - elapsed:.0f} s the workers are {outcome} (see --restart-after)."
        )

    def _ask(self, seconds: float) -> list[Stack | None]:
        return self._connection.ask_all(Where(), seconds, self._ranks)

    def _is_transferring(self, answers: list[Stack | None]) -> bool:
        """Whether a rank is inside a transfer, and its host's network is busy."""
        if not any(answer and answer.network_bytes for answer in answers):
            return False
        time.sleep(_SAMPLE_SECONDS)
        later = self._ask(_LAST_ANSWER_SECONDS)
        # A transfer with a rank that is silent never ends, whatever else the network carries.
        return all(later) and any(
            then and now and 0 < then.network_bytes < now.network_bytes - _LEAST_BYTES
            for then, now in zip(answers, later, strict=True)
        )

    def _name(self, busy: dict[int, bool]) -> str:
        return name_ranks(busy or self._ranks)

    def _busy(self, answers: list[Stack | None]) -> dict[int, bool]:
        """For each rank that still runs, whether it is inside TensorFlow."""
        return {
            rank: bool(answer and answer.in_tensorflow)
            for rank, answer in zip(self._ranks, answers, strict=True)
            if not answer or answer.busy
        }
