"""What an objective gets in place of Optuna's `Trial`, which stays with its study."""

import functools
from types import SimpleNamespace
from typing import Any

from hvdnb.errors import UsageError
from hvdnb.protocol.events import Asking
from hvdnb.protocol.trials import as_text, from_text
from hvdnb.worker import exchange
from hvdnb.worker.context import worker
from hvdnb.worker.questions import Questions

_ATTRIBUTES = ("number", "params", "distributions", "user_attrs", "datetime_start")


class RemoteTrial:
    """The ranks of a group get the same suggestions, and its first rank's reports count."""

    def __init__(self, questions: Questions) -> None:
        self._questions = questions

    def report(self, value: Any, step: int) -> None:
        if worker().rank == 0:
            self._call("report", float(value), int(step))

    def set_user_attr(self, key: str, value: Any) -> None:
        if worker().rank == 0:
            self._call("set_user_attr", key, value)

    def should_prune(self) -> bool:
        """Call it on every rank of the group."""
        return exchange.broadcast(worker().rank == 0 and self._call("should_prune"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("suggest_"):
            return functools.partial(self._call, name)
        if name in _ATTRIBUTES:
            return self._call(name)
        if name == "study":
            return SimpleNamespace(**self._call(name), stop=functools.partial(self._call, "stop"))
        raise AttributeError(f"On a worker, an Optuna trial has no {name}.")

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not self._questions.is_main_thread:
            raise UsageError("Use the Optuna trial in the worker's main thread.")
        answer = self._questions.ask(Asking("optuna", as_text((name, args, kwargs))))
        value, refusal = from_text(answer or "")
        if refusal:
            raise UsageError(f"trial.{name}: {refusal}")
        return value
