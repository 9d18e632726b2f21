"""Tells the user's code from installed code, and whether two sides have the same version of it."""

import ast
import dis
import functools
import hashlib
import linecache
import logging
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

# Wherever they lie, each side uses its own.
_LIBRARIES = {"hvdnb", "keras", "tf_keras", "tensorflow", "horovod", "numpy", "cloudpickle"}
_PLAIN = (type(None), type(...), int, float, complex, str, bytes, range, slice, PurePath)
# What Python keeps about a class or module, which has no say in what its code computes.
BOOKKEEPING = {
    *("__dict__", "__weakref__", "__doc__", "__slotnames__", "_abc_impl", "__annotations__"),
    *("__builtins__", "__loader__", "__spec__", "__cached__", "__warningregistry__"),
}
_PLACES = {"__file__", "__path__", "__firstlineno__"}


def is_users_module(name: object) -> bool:
    """Whether it is a loaded Python file that no installer has put in its place."""
    if not isinstance(name, str) or name not in sys.modules or name == "__main__":
        return False
    package = name.partition(".")[0]
    if package in _LIBRARIES or package in sys.stdlib_module_names:
        return False
    members = getattr(sys.modules[name], "__dict__", {})
    if file := members.get("__file__"):
        return file.endswith(".py") and not _is_installed(file, package)
    return any(not _is_installed(folder, package) for folder in members.get("__path__", ()))


@functools.cache
def _is_installed(place: str, package: str) -> bool:
    path = Path(place)
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    # `pip install --target` leaves this beside the package.
    homes = [folder.parent for folder in (path, *path.parents) if folder.stem == package]
    return any(any(home.glob(f"{package}-*.dist-info")) for home in homes)


def named(module: str, qualified_name: str) -> Any:
    """What a loaded module has under this name, if anything."""
    found = sys.modules.get(module)
    for part in filter(None, qualified_name.split(".")):
        found = getattr(found, part, None)
    return found


def is_installed_code(value: Any) -> bool:
    """Whether a module, class or function is found by its name in an installed library."""
    if isinstance(value, ModuleType):
        name = value.__name__
        return name in sys.modules and name != "__main__" and not is_users_module(name)
    if value.__module__ == "__main__" or is_users_module(value.__module__):
        return False
    return value.__module__ == "builtins" or named(value.__module__, value.__qualname__) is value


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def globals_of(function: FunctionType) -> dict[str, Any]:
    scope, reads = function.__globals__, ("LOAD_GLOBAL", "LOAD_NAME")
    names = (step.argval for step in instructions(function.__code__) if step.opname in reads)
    return {name: scope[name] for name in names if name in scope}


@functools.lru_cache(maxsize=64)
def _literals(source: str) -> set[str]:
    """The names that a module assigns once only, as in `FACTOR = 7`."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return set()
    stores = Counter(
        n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
    )
    names = set()
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(value)) if value is not None:
                names.add(name)
    return {name for name in names if stores[name] == 1}


class _Opaque(Exception):
    """A value whose equality cannot be judged."""


def fingerprint(value: Any, with_data: bool = True) -> str | None:
    """Equal for values that behave alike; None if that cannot be told.

    Without data, only code and a module's literal constants count. Its other state may rightly
    differ from side to side, as a rank's number does.
    """
    try:
        description = _Description(with_data).of(value)
    except Exception:  # Besides _Opaque, whatever the user's objects raise when looked at.
        return None
    return hashlib.sha256(repr(description).encode()).hexdigest()


class _Description:
    """Turns a value, with all the code and data that it reaches, into nested lists of text."""

    def __init__(self, with_data: bool) -> None:
        self._with_data = with_data
        self._seen: dict[int, int] = {}

    def of(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return repr(value)
        if type(value) in (list, tuple):
            return [type(value).__name__, *map(self.of, value)]
        if type(value) in (set, frozenset):
            return ["set", *sorted(repr(self.of(member)) for member in value)]
        if type(value) is dict:
            return ["dict", *map(self.of, value.items())]
        if isinstance(value, CodeType):
            arguments = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
            return self.of([value.co_code, value.co_consts, value.co_names, arguments])
        if isinstance(value, ModuleType | type | FunctionType):
            return self._of_code(value)
        if isinstance(value, staticmethod | classmethod):
            return [type(value).__name__, self.of(value.__func__)]
        if isinstance(value, property):
            return self.of([value.fget, value.fset])
        if isinstance(value, functools.partial):
            return self.of([value.func, value.args, value.keywords])
        if isinstance(value, logging.Logger):
            return ["logger", value.name]
        if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType):
            return [value.__module__, value.__name__]
        if hasattr(type(value), "python_function"):
            return ["tf.function", self.of(value.python_function)]
        if not self._with_data:
            return type(value).__name__
        numpy = sys.modules.get("numpy")
        if numpy and type(value) is numpy.ndarray and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        raise _Opaque

    def _of_code(self, value: Any) -> Any:
        if is_installed_code(value):
            return ["installed", getattr(value, "__module__", ""), value.__name__]
        if id(value) in self._seen:
            return self._seen[id(value)]
        self._seen[id(value)] = len(self._seen)
        if isinstance(value, FunctionType):
            defaults = self.of([value.__code__, value.__defaults__, value.__kwdefaults__])
            cells = [self._of_cell(cell) for cell in value.__closure__ or ()]
            return [
                defaults,
                cells,
                self._of_members(globals_of(value) | vars(value), value.__globals__),
            ]
        bases = self.of(value.__bases__) if isinstance(value, type) else []
        scope = vars(sys.modules.get(value.__module__, value) if isinstance(value, type) else value)
        return [value.__name__, bases, self._of_members(dict(vars(value)), scope)]

    def _of_cell(self, cell: Any) -> Any:
        try:
            contents = cell.cell_contents
        except ValueError:
            return "empty"
        return self.of(contents)

    def _of_members(self, members: dict[str, Any], scope: Mapping[str, Any]) -> Any:
        described = []
        constants = (
            ()
            if self._with_data
            else _literals("".join(linecache.getlines(scope.get("__file__") or "")))
        )
        for name in sorted(members.keys() - BOOKKEEPING - _PLACES):
            value = members[name]
            is_code = callable(value) or isinstance(value, ModuleType | classmethod | property)
            is_constant = name in constants and isinstance(value, _PLAIN)
            if self._with_data or is_code or is_constant:
                described.append([name, self.of(value)])
        return described
