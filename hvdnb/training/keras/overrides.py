"""Models that override `fit`, `evaluate` or `predict`, as keras-hub's tasks do to preprocess.

The model's own method is called. Where that calls Keras's, the distributed one answers instead.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from hvdnb.worker.context import note, worker

Implementation = Callable[..., Any]


@dataclass(eq=False)
class _Redirection:
    model: Any
    name: str
    implementation: Implementation
    is_running: bool = False
    calls: int = 0


_redirections: list[_Redirection] = []
# hvdnb's own methods of `keras.Model`, by name.
installed: dict[str, Any] = {}


def is_overridden(model: Any, name: str) -> bool:
    return getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name)


def _is_tracked(name: str) -> bool:
    """Whether an autologger has wrapped Keras's method. It is to see one rank's fit."""
    return worker().rank == 0 and installed.get(name) not in (None, getattr(keras.Model, name))


def given(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not `function`'s defaults. An override may have its own, or not take them."""
    parameters = inspect.signature(function).parameters
    return {
        name: value
        for name, value in arguments.items()
        if type(value) is not type(default := parameters[name].default) or value != default
    }


def call(
    model: Any, name: str, arguments: Mapping[str, Any], implementation: Implementation
) -> Any:
    """`implementation` takes the arguments of Keras's method, by name."""
    is_wrapped = is_overridden(model, name) or _is_tracked(name)
    if not is_wrapped or _waiting(model, name):  # It may call hvdnb itself.
        if outer := _waiting(model, name):
            outer.calls += 1
        return implementation(**arguments)
    named = dict(arguments)
    # By position, since an override may have its own names for them.
    x, y = named.pop("x", None), named.pop("y", None)
    data = [x] if y is None else [x, y]
    method = getattr(model, name)
    if not takes(method, ["return_dict"]):
        named.pop("return_dict", None)
    redirection = _Redirection(model, name, implementation)
    _redirections.append(redirection)
    try:
        result = method(*data, **named)
    finally:
        _redirections.remove(redirection)
    if not redirection.calls and worker().size > 1:
        note(
            f"{type(model).__name__}.{name} never calls Keras's {name}, so each rank ran it alone "
            f"on its own data. For the result of one process, call super().{name}(...) in it."
        )
    return result


def takes(method: Any, names: Iterable[str]) -> bool:
    parameters = inspect.signature(method).parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return takes_any or set(names) <= set(parameters)


def _waiting(model: Any, name: str) -> _Redirection | None:
    for each in reversed(_redirections):
        if each.model is model and each.name == name:
            return None if each.is_running else each
    return None


def redirected(model: Any, name: str) -> Implementation | None:
    """What to call in place of Keras's method, if hvdnb has called the override."""
    redirection = _waiting(model, name)
    if redirection is None:
        return None

    def run(**arguments: Any) -> Any:
        arguments |= arguments.pop("kwargs", {})
        for unused in ("max_queue_size", "workers", "use_multiprocessing"):  # Keras 2 has these.
            arguments.pop(unused, None)
        redirection.calls, redirection.is_running = redirection.calls + 1, True
        try:
            return redirection.implementation(**arguments)
        finally:
            redirection.is_running = False

    return run
