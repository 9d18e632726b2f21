"""Tells when a pushed function's own copy of a global is not the workers' variable of that name."""

import functools
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from hvdnb.serialization.fingerprints import fingerprint, globals_of


class PushedCode:
    """Defines pushed values in the cells' namespace, and watches the globals that they brought."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        # By pushed name: the value's id, and the globals of which nothing has been said yet.
        self._watched: dict[str, tuple[int, dict[str, Any]]] = {}
        # The ids of variables that have been found equal, since comparing data takes time.
        self._equal: set[tuple[str, int]] = set()

    def define(self, values: dict[str, Any]) -> None:
        self._namespace.update(values)
        self._equal.clear()
        for name, value in values.items():
            self._watched[name] = id(value), _brought_along(value)

    def report_differences(self) -> None:
        for pushed, (identity, brought) in list(self._watched.items()):
            if not brought or id(self._namespace.get(pushed)) != identity:
                del self._watched[pushed]
                continue
            for name in [name for name in brought if self._differs(name, brought[name])]:
                del brought[name]
                print(
                    f"hvdnb: {pushed} brought its own {name} from the notebook, and does not see "
                    f"the workers' {name}. Pass {name} as an argument, or define {pushed} in a "
                    "%%hvd cell.",
                    file=sys.stderr,
                )

    def brought_along(self, names: set[str]) -> list[tuple[str, str]]:
        """Pairs of a pushed name, and one of these of which it has the notebook's value."""
        return [
            (pushed, name)
            for pushed, (identity, _) in self._watched.items()
            if id(value := self._namespace.get(pushed)) == identity
            for name, brought in _brought_along(value).items()
            if name in names and not isinstance(brought, ModuleType)
        ]

    def _differs(self, name: str, brought: Any) -> bool:
        own = self._namespace.get(name, brought)
        if own is brought or (name, id(own)) in self._equal:
            return False
        if (found := fingerprint(own)) is None or found != fingerprint(brought):
            return True
        if isinstance(own, list | tuple | dict | set) or hasattr(own, "shape"):
            self._equal.add((name, id(own)))
        return False


def _brought_along(value: Any) -> dict[str, Any]:
    """The notebook's globals that the value's code reads, also through the functions it calls."""
    brought: dict[str, Any] = {}
    waiting = [value]
    while waiting:
        for function in _functions_of(waiting.pop()):
            scope = function.__globals__
            # Unlike a module's own scope, one that came in a pickle has no __spec__.
            if scope.get("__name__") == "__main__" and "__spec__" not in scope:
                new = {k: v for k, v in globals_of(function).items() if k not in brought}
                brought |= new
                waiting += new.values()
    return brought


def _functions_of(value: Any) -> Iterator[FunctionType]:
    if isinstance(value, FunctionType):
        yield value
    elif isinstance(value, functools.partial):
        yield from _functions_of(value.func)
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield from _functions_of(value.__func__)
    else:
        for cls in (value if isinstance(value, type) else type(value)).__mro__:
            if cls.__module__ == "__main__":
                for member in vars(cls).values():
                    if isinstance(member, FunctionType | staticmethod | classmethod):
                        yield from _functions_of(member)
