"""Single numbers that both the user and the run may change, such as a learning rate."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import tensorflow as tf

from hvdnb.training.checkpoints import files, loose_state
from hvdnb.training.checkpoints.descriptions import describe

# For each model and path: what the user had given, and what the last fit made of it.
_after_fit: WeakKeyDictionary[Any, dict[str, tuple[Any, Any]]] = WeakKeyDictionary()


class Turned(NamedTuple):
    """A number that the user has set to a value that the saved run never had."""

    first: Any
    saved: Any
    now: Any
    was_constant: bool


def _exact_values(model: Any) -> dict[str, Any]:
    return {
        path: variable.numpy()
        for path, variable in loose_state.variables_of(model).items()
        if variable.shape == () and tf.as_dtype(variable.dtype) != tf.string
    }


def _values(model: Any) -> dict[str, Any]:
    return {path: describe(value.item()) for path, value in _exact_values(model).items()}


class Dials:
    """Tells the user's changes from those of a warm-up, a callback or a step."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._exact, self._now = _exact_values(model), _values(model)
        self._given = dict(self._now)
        for path, (given, left) in _after_fit.get(model, {}).items():
            if self._now.get(path) == left:
                self._given[path] = given
        self._records = {path: self._new_record(path) for path in self._now}

    def _new_record(self, path: str) -> dict[str, list[Any]]:
        return {"first": [self._given[path], self._now[path]], "saved": []}

    def compare(self, records: dict[str, Any]) -> dict[str, Turned]:
        """Also takes up the saved run's records, to carry them on."""
        turned = {}
        for path in self._now:
            if path not in records:
                continue
            self._records[path] = record = records[path]
            known = record["first"] + record["saved"]
            if self._given[path] not in known and self._now[path] not in known:
                is_constant = len(set(known[1:])) == 1
                turned[path] = Turned(known[0], known[-1], self._now[path], is_constant)
        return turned

    def keep_given(self, path: str) -> Any:
        """The run goes on from the user's value, which is returned."""
        self._records[path] = self._new_record(path)
        return self._exact[path]

    def paths(self) -> list[str]:
        return list(self._now)

    def record(self) -> dict[str, Any]:
        """A model may be loaded from any of the kept checkpoints, so each one's value is known."""
        for path, value in _values(self._model).items():
            if record := self._records.get(path):
                record["saved"] = [*record["saved"], value][-files.KEPT :]
        return self._records

    def remember(self) -> None:
        """At the end of a fit, however it ends."""
        left = _values(self._model)
        _after_fit[self._model] = {
            path: (given, left[path]) for path, given in self._given.items() if path in left
        }
