"""Packs a worker's variables, so that new workers get them with all that they share."""

import enum
import functools
import io
import linecache
import marshal
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from hvdnb.errors import UsageError
from hvdnb.serialization import tensorflow_objects
from hvdnb.serialization.packing import Extension, pack
from hvdnb.worker import stacks
from hvdnb.worker.rescue import memory_maps, process_wide
from hvdnb.worker.rescue.digests import is_cached_in_a_cell
from hvdnb.worker.rescue.framework_objects import FrameworkObjects

# Two variables need not stay together for sharing one of these.
_UNCHANGING = (str, bytes, tuple, frozenset, type, ModuleType, FunctionType, BuiltinFunctionType)
_UNCHANGING_TOO = (CodeType, np.dtype, np.ufunc, enum.Enum)


class _CellsGlobals(dict):
    """Arrives as the namespace of the new worker's cells."""

    def __reduce__(self) -> Any:
        return vars, (sys.modules["__main__"],)


class _Extension(Extension):
    smallest_buffer = 256 * 1024

    def __init__(self, namespace: dict[str, Any], objects: FrameworkObjects) -> None:
        self._namespace, self._objects = namespace, objects
        self._globals = _CellsGlobals(__name__="__main__")
        self.shareable: dict[int, Any] = {}

    def reduce(self, pickler: cloudpickle.Pickler, value: Any) -> Any:
        by_value = functools.partial(cloudpickle.Pickler.reducer_override, pickler)
        if value is sys.modules["__main__"]:
            return import_module, ("__main__",)
        if isinstance(value, FunctionType) and value.__globals__ is self._namespace:
            # Left to itself, cloudpickle would give it copies of the variables that it uses.
            pickler.globals_ref[id(self._globals)] = self._globals
            return by_value(_with_globals(value, self._globals))
        if isinstance(value, type | FunctionType | ModuleType):
            return by_value(value)  # The new workers import the user's files as these did.
        if name := process_wide.name_of(value):
            return process_wide.look_up, name
        if is_cached_in_a_cell(value):
            return _cache_again, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, CodeType) and value.co_filename in stacks.CELL_NAMES:
            path = value.co_filename
            # A list would count as shared, and tie all of a cell's functions together.
            origin = path, stacks.CELL_NAMES[path], tuple(linecache.getlines(path))
            return _load_code, (marshal.dumps(value), *origin)
        if isinstance(value, np.ndarray) and (place := memory_maps.place_of(value)):
            return memory_maps.open_again, (place, isinstance(value, np.memmap))
        if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
            raise TypeError("a file belongs to the process that opened it")
        return self._objects.reduce(value) or tensorflow_objects.reduce(value, is_in_model=True)

    def attachments(self, keras_object: Any) -> Callable[[], None] | None:
        return self._objects.attachments(keras_object)

    def saw(self, values: Iterable[Any]) -> None:
        self.shareable = {
            id(value): value
            for value in values
            if not isinstance(value, (*_UNCHANGING, *_UNCHANGING_TOO)) or _is_from_a_cell(value)
        }


def _is_from_a_cell(value: Any) -> bool:
    return isinstance(value, FunctionType) and value.__module__ == "__main__"


def _with_globals(function: FunctionType, scope: dict[str, Any]) -> FunctionType:
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    return copy


def _cache_again(function: FunctionType, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _load_code(data: bytes, path: str, cell: str, lines: tuple[str, ...]) -> CodeType:
    """With its lines, which AutoGraph and tracebacks need."""
    linecache.cache[path] = (sum(map(len, lines)), None, list(lines), path)
    stacks.CELL_NAMES.setdefault(path, cell)
    return marshal.loads(data)


class Packer:
    """Takes variables one by one, and gives groups of those that share an object."""

    def __init__(self, namespace: dict[str, Any], objects: FrameworkObjects) -> None:
        self._namespace, self._objects = namespace, objects
        # The values, the objects in them, and their parts while they are one variable.
        self._groups: list[tuple[dict[str, Any], dict[int, Any], list[memoryview] | None]] = []

    def add(self, name: str, value: Any) -> None:
        """Raises UsageError if it cannot be packed."""
        extension = _Extension(self._namespace, self._objects)
        parts: list[memoryview] | None = pack({name: value}, extension=extension)
        values, inside, apart = {name: value}, extension.shareable, []
        for group in self._groups:
            if inside.keys().isdisjoint(group[1]):
                apart.append(group)
            else:
                values, inside, parts = group[0] | values, group[1] | inside, None
        self._groups = [*apart, (values, inside, parts)]

    def take_groups(self) -> Iterable[tuple[list[str], list[memoryview] | UsageError]]:
        groups = [(values, parts) for values, _, parts in self._groups]
        self._groups = []
        for values, parts in groups:
            try:
                yield list(values), parts or self.pack(values)
            except UsageError as error:
                yield list(values), error

    def pack(self, values: Mapping[str, Any]) -> list[memoryview]:
        return pack(values, extension=_Extension(self._namespace, self._objects))
