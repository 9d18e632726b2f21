"""Sends the user's classes, functions and modules as copies, for a side that lacks that version."""

import hashlib
import linecache
import marshal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import cloudpickle

from hvdnb.serialization.fingerprints import BOOKKEEPING, fingerprint, is_users_module, named

# The classes that have left or arrived, by fingerprint, so that one that returns is itself again.
_travelled: WeakValueDictionary[str, type] = WeakValueDictionary()
# Copies that have been made and still wait for their members.
_unfilled: WeakSet[Any] = WeakSet()


def reduce(value: Any, by_value: Callable[[Any], Any], with_data: bool) -> Any:
    """`by_value` is cloudpickle's reducer. The receiver keeps its own version if that is equal."""
    if isinstance(value, ModuleType):
        module, name = value.__name__, ""
        make, fill = ModuleType, _fill_module
        arguments: tuple = (module,)
        members = {key: member for key, member in vars(value).items() if key not in BOOKKEEPING}
    else:
        module, name = value.__module__, value.__qualname__
        reduced = _as_if_from_a_cell(value, by_value)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, arguments, members, _, _, fill = reduced
    identity = fingerprint(value, with_data)
    if isinstance(value, type):
        # With its tracking id, cloudpickle would overwrite an earlier copy that models still use.
        arguments = (*arguments[:-2], None, arguments[-1])
        if identity:
            _travelled[identity] = value
    origin = (module, name, identity, with_data)
    state = (fill, members, _registered_name(value))
    return _own_or_copy, (*origin, make, arguments), state, None, None, _fill_copy


def _as_if_from_a_cell(value: Any, by_value: Callable[[Any], Any]) -> Any:
    name = value.__module__
    if not is_users_module(name) or name in cloudpickle.list_registry_pickle_by_value():
        return by_value(value)
    cloudpickle.register_pickle_by_value(sys.modules[name])
    try:
        return by_value(value)
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[name])


def _registered_name(value: Any) -> str | None:
    if (keras := sys.modules.get("keras")) and not isinstance(value, ModuleType):
        name = keras.saving.get_registered_name(value)
        return name if ">" in name and name != value.__name__ else None
    return None


def _own_or_copy(
    module: str, name: str, identity: str | None, with_data: bool, make: Any, arguments: tuple
) -> Any:
    if identity:
        with suppress(Exception):  # The copy needs no module.
            import_module(module)
        for own in (named(module, name), _travelled.get(identity)):
            if own is not None and fingerprint(own, with_data) == identity:
                return own
        if not with_data and named(module, name) is not None:
            _report_other_version(module)
    copy = make(*arguments)
    _unfilled.add(copy)
    if identity and isinstance(copy, type):
        _travelled[identity] = copy
    return copy


def _report_other_version(module: str) -> None:
    if not any(getattr(copy, "__module__", None) == module for copy in _unfilled):
        print(
            f"hvdnb: the notebook and the workers have different versions of {module}. What was "
            "sent is a copy, with the sender's values of that module's variables. "
            "%autoreload 2 keeps both sides up to date.",
            file=sys.stderr,
        )


def _fill_copy(value: Any, state: tuple) -> None:
    if value not in _unfilled:
        return
    _unfilled.discard(value)
    fill, members, registered_name = state
    fill(value, members)
    # So that a model saved on this side loads again. A name that is taken here stays as it is.
    keras = sys.modules.get("keras")
    if registered_name and keras and keras.saving.get_registered_object(registered_name) is None:
        keras.saving.register_keras_serializable(*registered_name.split(">", 1))(value)


def _fill_module(module: ModuleType, members: dict[str, Any]) -> None:
    vars(module).update(members)


class Sources:
    """Sends code with its lines, which AutoGraph and tracebacks need on the other side."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[str, list[str]]] = {}

    def reduce(self, code: CodeType) -> Any:
        path = code.co_filename
        if path not in self._files:
            lines = linecache.getlines(path)
            # The other side may have another text under the same path.
            version = hashlib.sha256("".join(lines).encode(errors="replace")).hexdigest()[:8]
            self._files[path] = (path if version in path else f"{path} (copy {version})", lines)
        return _load_code, (marshal.dumps(code), *self._files[path])


def _load_code(data: bytes, path: str, lines: list[str]) -> CodeType:
    if lines:
        linecache.cache[path] = (sum(map(len, lines)), None, lines, path)
    return _moved(marshal.loads(data), path)


def _moved(code: CodeType, path: str) -> CodeType:
    constants = tuple(_moved(c, path) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=path, co_consts=constants)


def is_code(value: Any) -> bool:
    return issubclass(type(value), type | FunctionType | ModuleType)


def is_from_users_module(value: Any) -> bool:
    return is_users_module(value.__name__ if isinstance(value, ModuleType) else value.__module__)
