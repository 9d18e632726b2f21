"""Runs the trials of one sweep on this rank."""

import gc
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hvdnb import serialization
from hvdnb.errors import UsageError
from hvdnb.protocol.events import TrialEnded
from hvdnb.protocol.requests import BeginSweep, RunTrial
from hvdnb.serialization import variables
from hvdnb.worker import exchange, libraries
from hvdnb.worker.context import SweepTrial, note, worker
from hvdnb.worker.interrupts import call_user_code
from hvdnb.worker.pushed_code import PushedCode
from hvdnb.worker.questions import Questions
from hvdnb.worker.scalars import as_float
from hvdnb.worker.shell import Shell
from hvdnb.worker.sweep import isolation, misleading
from hvdnb.worker.sweep.cell_names import CellNames
from hvdnb.worker.sweep.optuna_trial import RemoteTrial

_LONGEST_VALUE = 80


class Sweep:
    """`function` is packed, and empty if the trials run a cell."""

    def __init__(
        self,
        request: BeginSweep,
        function: list[memoryview],
        shell: Shell,
        questions: Questions,
        pushed: PushedCode,
    ) -> None:
        self._request, self._function = request, function
        self._shell, self._questions = shell, questions
        self.source = request.source
        self._value, self._is_pruned = "", False
        if function:
            call_user_code(self._new_function)  # If it cannot be loaded, one error is enough.
        self._names = CellNames(shell.python_of(request.source), request.swept)
        isolation.warn_of_unequal_variables(worker(), None if function else self._names)
        isolation.warn_of_pushed_globals(worker(), pushed, self._names)
        if worker().rank == 0:
            misleading.warn_of_unused_values(worker(), shell.variables(), self._names)

    @contextmanager
    def scope(self, request: RunTrial) -> Iterator[None]:
        """Around a trial's whole job."""
        rank = worker()
        trial = rank.trial = SweepTrial(request.number, request.folder)
        self._value, self._is_pruned = "", False
        fresh = isolation.fresh_functions(rank, self._shell.variables(), self._names)
        with self._shell.scratch(fresh), isolation.own_random_numbers(rank, request.number):
            yield
        isolation.warn_of_changed_variables(rank)
        if request.number == 0 and rank.rank == 0:
            misleading.warn_of_last_batches(rank)
        rank.trial = None
        if rank.tasks:
            gc.collect()  # Models are cycles, and the next one needs the memory.
        if rank.rank == 0:
            rank.publish(
                TrialEnded(
                    _as_history(trial.epochs), self._value, self._is_pruned, sorted(trial.files)
                )
            )

    async def run(self, request: RunTrial) -> list[memoryview]:
        """Returns the packed result, on the group's first rank."""
        params = None
        if request.params is not None:
            parts = list(map(bytearray, request.params))
            params = call_user_code(lambda: serialization.unpack(parts))["params"]
        try:
            with libraries.own_mlflow_runs():
                value, result = await self._run_code(params)
        except Exception as error:
            if not any(kind.__name__ == "TrialPruned" for kind in type(error).__mro__):
                raise
            exchange.gather(None)  # A rank that goes on alone is then named as out of step.
            self._is_pruned = True
            return []
        if worker().rank:
            return []
        self._value = _in_short(value)
        return call_user_code(
            lambda: serialization.pack({"the result": result}, request.same_keras)
        )

    async def _run_code(self, params: dict[str, Any] | None) -> tuple[Any, Any]:
        """Returns the value to show, and the result."""
        if self._function:
            result = call_user_code(lambda: self._call(params))
            return result, result
        namespace = self._shell.namespace
        for name in self._names.own & {name.partition(".")[0] for name in self._request.outputs}:
            namespace.pop(name, None)  # An earlier cell's value would pass for this trial's.
        namespace.update(params or {})
        value = await self._shell.run_cell(self.source, self._request.name, show=False)
        return value, self._outputs() if worker().rank == 0 else None

    def _new_function(self) -> Any:
        """Anew for each trial, and with it what it has brought from the notebook."""
        function = serialization.unpack(self._function)["the function"]
        self._shell.prepare_function(function)
        return function

    def _call(self, params: dict[str, Any] | None) -> Any:
        function = self._new_function()
        return function(RemoteTrial(self._questions)) if params is None else function(**params)

    def _outputs(self) -> dict[str, Any]:
        """A missing one does not cost the others."""
        values: dict[str, Any] = {}
        for name in self._request.outputs:
            try:
                values |= variables.pick(self._shell.namespace, [name], "in the trial", "")
            except UsageError as error:
                note(f"-o gives None for {name}. {error}".strip())
        return values


def _as_history(epochs: dict[int, dict[str, float]]) -> dict[str, list[str]]:
    history: dict[str, list[str]] = {}
    for metrics in epochs.values():
        for name, value in metrics.items():
            history.setdefault(name, []).append(repr(value))
    return history


def _in_short(value: Any) -> str:
    """Empty for anything but text, numbers and a few of them together."""
    if isinstance(value, dict):
        parts = [f"{name} {text}" for name, each in value.items() if (text := _scalar(each))]
    else:
        parts = [*map(_scalar, value[:8] if isinstance(value, tuple | list) else [value])]
    return ", ".join(filter(None, parts))[:_LONGEST_VALUE]


def _scalar(value: Any) -> str:
    if isinstance(value, str | numbers.Integral):
        return str(value)
    is_one = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    number = as_float(value) if is_one else None
    return "" if number is None else f"{number:.4g}"
