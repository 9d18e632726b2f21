"""Exceptions whose message names the cause and the remedy."""

import difflib
from collections.abc import Iterable, Sequence
from enum import StrEnum


class EndReason(StrEnum):
    """Why a cluster has ended. Code decides by this, and never by the words that users read."""

    STOPPED = "stopped"
    KERNEL_ENDED = "kernel ended"
    IDLE = "idle"
    CANCELLED = "cancelled"
    TIME_LIMIT = "time limit"
    # A scheduler took the machines away, as by preemption or at a memory limit.
    EVICTED = "evicted"
    NO_ANSWER = "no answer"
    HOST_LOST = "host lost"
    WORKER_DIED = "worker died"
    FAILED = "failed"

    @property
    def is_deliberate(self) -> bool:
        """Whether somebody meant it, or it would only happen again."""
        return self in (self.STOPPED, self.KERNEL_ENDED, self.IDLE, self.CANCELLED, self.TIME_LIMIT)


class _WithoutTraceback:
    def _render_traceback_(self) -> list[str]:
        # IPython shows this instead of a traceback through hvdnb's own frames.
        return [f"{type(self).__name__}: {self}"]


class HvdnbError(_WithoutTraceback, Exception):
    """Base of every error that hvdnb raises on purpose.

    Its text is `cause` and then `notebook_advice`, which a batch job leaves out.
    """

    def __init__(self, *args: object, notebook_advice: str = "") -> None:
        super().__init__(*args)
        self.notebook_advice = notebook_advice

    @property
    def cause(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return self.cause + self.notebook_advice


class UsageError(HvdnbError, ValueError):
    """An option, name or argument cannot be used as given. Nothing was changed."""


class SetupError(HvdnbError):
    """Horovod could not be fetched, built, installed or loaded."""


class ClusterError(HvdnbError):
    """The workers did not start, are not running, or were lost."""

    def __init__(
        self, *args: object, reason: EndReason = EndReason.FAILED, notebook_advice: str = ""
    ) -> None:
        super().__init__(*args, notebook_advice=notebook_advice)
        self.reason = reason


class CellError(HvdnbError):
    """Code failed on the workers, which keep their variables. `ranks` are the first cause."""

    def __init__(
        self, message: str, ranks: Sequence[int] = (), *, notebook_advice: str = ""
    ) -> None:
        super().__init__(message, notebook_advice=notebook_advice)
        self.ranks = list(ranks)


class Interrupted(_WithoutTraceback, KeyboardInterrupt):
    """The user stopped code on the workers."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence with the closest of `choices`, or with all of them."""
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1, cutoff=0.7)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(choices)}."
