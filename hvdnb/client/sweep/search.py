"""Where a sweep's trials come from: a grid or list, or an Optuna study."""

import hashlib
import itertools
import math
import numbers
import re
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from hvdnb import serialization
from hvdnb.client.sweep.trial import Trial
from hvdnb.config.values import format_size, parse_count
from hvdnb.errors import UsageError
from hvdnb.protocol.trials import as_text, from_text

MOST_TRIALS = 10_000
_MOST_BYTES = 4 * 1024**2
_PLAIN_FOLDER = re.compile(r"[A-Za-z0-9_=,.+-]{1,100}")


class Search(ABC):
    """The job's thread calls its methods."""

    # Replaced, never changed.
    trials: list[Trial]
    # Whether `tell` needs the trial's result.
    needs_results = False

    @abstractmethod
    def next_trial(self) -> Trial | None:
        """None when there are no more."""

    def packed_params(self, trial: Trial) -> list[bytes] | None:
        """None if the trial asks for them."""
        return None

    def answer(self, trial: Trial, question: str) -> str:
        raise NotImplementedError

    def tell(self, trial: Trial) -> None:  # noqa: B027
        """Of its end."""


class Listed(Search):
    """Trials that are known beforehand."""

    def __init__(self, params: list[dict[str, Any]], same_keras: bool) -> None:
        self._packed = [_pack(each, same_keras) for each in params]
        self.trials, folders = [], Counter[str]()
        for number, each in enumerate(params):
            folder = _folder_for(each, self._packed[number])
            folders[folder.lower()] += 1
            again = f"-{count}" if (count := folders[folder.lower()]) > 1 else ""
            self.trials.append(Trial(number, each, folder + again))
        self._waiting = iter(self.trials)

    def next_trial(self) -> Trial | None:
        return next(self._waiting, None)

    def packed_params(self, trial: Trial) -> list[bytes]:
        return self._packed[trial.number]


class OptunaSearch(Search):
    """The study stays in the notebook, and answers the trials' calls."""

    needs_results = True

    def __init__(self, study: Any, count: int) -> None:
        self._study, self._left = study, count
        self._own: dict[int, Any] = {}
        self.trials = []

    def next_trial(self) -> Trial | None:
        if not self._left:
            return None
        self._left -= 1
        own = self._study.ask()
        self._own[own.number] = own
        self.trials = [*self.trials, Trial(own.number, {}, f"trial-{own.number}")]
        return self.trials[-1]

    def answer(self, trial: Trial, question: str) -> str:
        own = self._own[trial.number]
        try:
            name, args, kwargs = from_text(question)
            value: Any = None
            if name == "stop":
                self._left = 0
            elif name == "study":
                value = {"study_name": own.study.study_name, "directions": own.study.directions}
            else:
                member = getattr(own, name)
                value = member(*args, **kwargs) if callable(member) else member
            trial.params = own.params
            return as_text((value, ""))
        except Exception as error:
            return as_text((None, f"{type(error).__name__}: {error}"))

    def tell(self, trial: Trial) -> None:
        own, states = self._own.pop(trial.number), sys.modules["optuna"].trial.TrialState
        values = trial.result.tolist() if hasattr(trial.result, "tolist") else trial.result
        if trial.status == "finished" and not _are_numbers(values, self._study.directions):
            trial.status = "failed"
            trial.error = (
                f"The function returned {trial.result!r:.60}. Optuna needs one number for each "
                "direction of the study, and no NaN."
            )
        try:
            if trial.status == "finished":
                self._study.tell(own, values)
            else:
                self._study.tell(
                    own, state=states.PRUNED if trial.status == "pruned" else states.FAIL
                )
        except RuntimeError as error:
            if "Study.stop" not in str(error):
                raise
            self._left = 0  # A grid has been exhausted. The trial is stored all the same.


def choose_search(trials: Any, n_trials: int | None, same_keras: bool) -> Search:
    optuna = sys.modules.get("optuna")
    if optuna and isinstance(trials, optuna.Study):
        if n_trials is None:
            raise UsageError("An Optuna study needs n_trials=, the number of trials to run.")
        return OptunaSearch(trials, _limited(parse_count(n_trials)))
    if n_trials is not None:
        raise UsageError("n_trials is for an Optuna study. A grid or list runs all its trials.")
    params = _combinations(trials) if isinstance(trials, Mapping) else trials
    if not isinstance(params, list | tuple) or not all(isinstance(p, Mapping) for p in params):
        raise UsageError(
            'The trials are a dict of lists, such as {"lr": [0.1, 0.01]}, a list of dicts, or an '
            "Optuna study."
        )
    _limited(len(params))
    for name in {name for each in params for name in each}:
        if not isinstance(name, str):
            raise UsageError(f"A trial's parameters need names, and {name!r} is none.")
    return Listed([dict(each) for each in params], same_keras)


def _combinations(grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    lists = []
    for name, values in grid.items():
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise UsageError(f"{name} needs a list of values, such as [{values!r:.40}].")
        lists.append(list(itertools.islice(values, MOST_TRIALS + 1)))
    _limited(math.prod(map(len, lists)) if lists else 0)
    return [dict(zip(grid, each, strict=True)) for each in itertools.product(*lists)]


def _limited(count: int) -> int:
    if not count:
        raise UsageError("The sweep has no trials. Give each name at least one value.")
    if count > MOST_TRIALS:
        raise UsageError(f"A sweep can have {MOST_TRIALS:,} trials. Use fewer values, or Optuna.")
    return count


def _pack(params: dict[str, Any], same_keras: bool) -> list[bytes]:
    parts = serialization.pack({"params": params}, same_keras)
    if sum(part.nbytes for part in parts) > _MOST_BYTES:
        raise UsageError(
            f"A trial's parameters can have {format_size(_MOST_BYTES)}. Push large values, and "
            "sweep over their names or positions."
        )
    return [bytes(part) for part in parts]


def _folder_for(params: dict[str, Any], packed: list[bytes]) -> str:
    """By the values, so that a trial finds its checkpoint in a changed grid, and no other's."""
    name = ",".join(f"{name}={params[name]}" for name in sorted(params))
    if not _prints_whole(params):
        return hashlib.sha256(b"".join(packed)).hexdigest()[:12]
    return name if _PLAIN_FOLDER.fullmatch(name) else hashlib.sha256(name.encode()).hexdigest()[:12]


def _prints_whole(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_prints_whole, value.items()))
    if isinstance(value, list | tuple):
        return all(map(_prints_whole, value))
    return value is None or isinstance(value, str | numbers.Number | PurePath)


def _are_numbers(result: Any, directions: list[Any]) -> bool:
    values = result if isinstance(result, list | tuple) else [result]
    try:
        return len(values) == len(directions) and not any(math.isnan(each) for each in values)
    except (TypeError, ValueError, RuntimeError):
        return False
