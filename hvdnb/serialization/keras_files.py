"""Sends a model as Keras saves it: for Keras 2, between versions, or if it cannot be pickled.

Such a file knows classes and functions by name only, so the model's own go along.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import FunctionType
from typing import Any

from hvdnb.errors import UsageError
from hvdnb.internals.keras import all_layers
from hvdnb.serialization.fingerprints import is_installed_code
from hvdnb.serialization.keras_objects import (
    is_a,
    is_keras_2,
    keras_bases,
    library_of,
    own_attributes,
)
from hvdnb.serialization.model_checks import other_ways


class Files:
    """Reduces the Keras objects of one transfer."""

    def __init__(self, obstacle: str = "") -> None:
        # Why a plain copy has failed, if one was tried.
        self._obstacle = obstacle
        self._name = ""
        self._saving: set[int] = set()

    def begin(self, name: str, value: Any) -> Any:
        self._name = name
        return value

    def waiting(self) -> tuple | None:
        return None

    def conclusion(self) -> tuple:
        return (tuple,)

    def reduce(self, value: Any) -> Any:
        """None for a value that Keras does not save."""
        if not is_a(value, "Model", "KerasSaveable"):
            if is_a(value, "_BaseOptimizer"):
                return object.__new__, (type(value),), own_attributes(value)
            return None
        remedy = (
            "Let each subclass take **kwargs and return its arguments from get_config, or "
            + other_ways(self._name, value)
        )
        if self._obstacle:
            remedy += f" A plain copy needs no get_config, but: {self._obstacle}"
        if id(value) in self._saving:
            cause = "its code refers to the model through a variable"
            raise _cannot_rebuild(
                value.name, cause, f"Use `self`, or {other_ways(self._name, value)}"
            )
        self._saving.add(id(value))
        if is_keras_2(value) and not value.built:
            raise _cannot_rebuild(
                value.name, "it is not built", "Call it once, or give it an Input."
            )
        library = import_module(library_of(value))
        parts = list(_parts(value))
        try:
            with _distinct_names(library, parts) as objects:
                load, arguments = value.__reduce__()
        except (NotImplementedError, TypeError, ValueError) as error:
            raise _cannot_rebuild(value.name, _cause(error, parts), remedy) from None
        saved = (library.__name__, load, arguments, objects)
        return _load, (*saved, value.name, _settings(value), remedy)


def _parts(root: Any) -> Iterator[Any]:
    """The Keras objects in a model, with the functions and callable objects that they hold."""
    seen, waiting = set(), [root]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, list | tuple | set):
            waiting += value
        elif keras_bases(value) and hasattr(value, "__dict__"):
            if not is_a(value, "Node", "KerasTensor", "Tracker", "Callback"):
                yield value
                waiting += [v for name, v in own_attributes(value).items() if name != "build"]
        elif callable(value):
            yield value


class _NamedFunction:
    """Makes Keras 2 save a Lambda's function by name, instead of as code without its globals."""

    def __init__(self, name: str, function: Any) -> None:
        self.__name__, self._function = name, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


@contextmanager
def _distinct_names(library: Any, parts: list[Any]) -> Iterator[dict[str, Any]]:
    """The user's code by name. For as long as the block lasts, no two functions share a name."""
    objects: dict[str, Any] = {}
    names: dict[int, str] = {}
    with ExitStack() as undo:
        for part in parts:
            value = part if isinstance(part, FunctionType | type) else type(part)
            if str(value.__module__).startswith(("keras.", "tf_keras.", "builtins")):
                continue
            name = library.saving.get_registered_name(value)
            if isinstance(value, FunctionType):
                # "mse" and "relu" would be taken for Keras's own.
                is_taken = name in objects or any(
                    hasattr(home, name) for home in (library.losses, library.activations)
                )
                if (is_taken or name == "<lambda>") and not is_installed_code(value):
                    undo.callback(setattr, value, "__name__", value.__name__)
                    name = value.__name__ = f"{value.__name__.strip('<>')}_{len(objects)}"
                names[id(value)] = name
            elif objects.get(name, value) is not value:
                raise TypeError(f"two different classes are both called {name}")
            objects[name] = value
            objects.setdefault(value.__name__, value)
        for part in parts:
            if is_a(part, "Lambda") and is_keras_2(part) and id(part.function) in names:
                undo.callback(vars(part).update, function=part.function)
                vars(part)["function"] = _NamedFunction(names[id(part.function)], part.function)
        yield objects


def _settings(model: Any) -> list[dict[str, Any]]:
    """Numbers and texts in the user's own layers, which Keras resets unless get_config has them."""
    return [
        {
            name: value
            for name, value in vars(layer).items()
            if not name.startswith("_")
            and name not in ("name", "built", "compiled")
            and isinstance(value, int | float | str)
        }
        for layer in _own_layers(model)
    ]


def _own_layers(model: Any) -> list[Any]:
    layers = all_layers(model) if is_a(model, "Layer") else []
    return [
        layer for layer in layers if not type(layer).__module__.startswith(("keras.", "tf_keras."))
    ]


def _cause(error: BaseException, parts: list[Any]) -> str:
    if isinstance(error, NotImplementedError):
        for part in parts:
            try:
                getattr(part, "get_config", dict)()
            except NotImplementedError:
                if not is_installed_code(type(part)):
                    return f"{type(part).__name__} has no get_config for its arguments"
    # Keras wraps the first error in others, which quote the whole configuration.
    while error.__context__:
        error = error.__context__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _cannot_rebuild(name: str, cause: str, remedy: str) -> UsageError:
    return UsageError(f"Keras cannot rebuild the model {name!r} ({cause}). {remedy}")


def _load(
    library: str,
    load: Any,
    arguments: tuple,
    objects: dict[str, Any],
    name: str,
    settings: list[dict[str, Any]],
    remedy: str,
) -> Any:
    with import_module(library).saving.custom_object_scope(objects):
        try:
            model = load(*arguments)
        except (TypeError, ValueError, AttributeError, LookupError, NotImplementedError) as error:
            raise _cannot_rebuild(name, _cause(error, []), remedy) from None
    for layer, before, after in zip(_own_layers(model), settings, _settings(model), strict=False):
        arguments_taken = inspect.signature(type(layer).__init__).parameters
        for key, setting in before.items():
            if key not in arguments_taken:
                vars(layer)[key] = setting
            elif after.get(key, setting) != setting:  # The constructor may have built on it.
                cause = f"{type(layer).__name__}.{key} would be {after[key]!r}, not {setting!r}"
                raise _cannot_rebuild(name, cause, remedy)
    return model
