"""Digests of variables, which are equal for equal values on any rank."""

import functools
import gc
import io
import pickle
import time
from collections import deque
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from hvdnb.protocol.rescue import Digest
from hvdnb.serialization.fingerprints import BOOKKEEPING, named
from hvdnb.worker.rescue import memory_maps, process_wide
from hvdnb.worker.rescue.framework_objects import FrameworkObjects, Trainable

_PIECE_BYTES = 16 * 1024**2
_ANY_TRAINABLE = object()
_CONTAINERS = (list, dict, set, deque, bytearray, tuple)
_CACHED = type(functools.cache(abs))


class Survey(cloudpickle.Pickler):
    """Looks through one value. `seconds` bounds that, apart from the time for arrays and models."""

    def __init__(self, value: Any, objects: FrameworkObjects, seconds: float = float("inf")):
        self._sink = _Sink(seconds)
        super().__init__(self._sink, protocol=5)
        self.fast = True  # A memo would tell equal strings from identical ones.
        self._objects = objects
        self._seen: dict[int, tuple[int, Any]] = {}
        self.trainables: list[tuple[Any, Trainable]] = []
        # The objects in which lists and dicts may lie.
        self._holders: list[Any] = [value]
        # The global names that its code uses.
        self.names: set[str] = set()
        # Two values with one of these in common may change together.
        self.links: set[object] = {id(value)}
        self.digest: Digest | None = None
        with suppress(Exception):  # Whatever the user's objects raise when they are looked at.
            self.dump(value)
            states = tuple(trainable.digest for _, trainable in self.trainables)
            self.digest = Digest(self._sink.hash.hexdigest(), states)
            self.links |= _containers_in(self._holders)
        self.is_too_slow = self._sink.is_late
        self._holders.clear()
        self._seen.clear()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and _is_importable(value):
            return NotImplemented
        if id(value) in self._seen:
            return int, (self._seen[id(value)][0],)
        if name := process_wide.name_of(value):
            return tuple, (name,)
        if isinstance(value, np.ndarray | np.dtype) or callable(value) or _has_attributes(value):
            began = time.monotonic()
            description = self._describe(value)
            self._sink.due_at += time.monotonic() - began
            if not isinstance(value, np.ndarray | np.dtype | ModuleType):
                self._seen[id(value)] = len(self._seen), value
            if description is not None:
                return tuple, (description,)
        if isinstance(value, CodeType):
            self.names.update(value.co_names)
            return tuple, ([value.co_code, value.co_consts, value.co_names, value.co_varnames],)
        if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
            raise TypeError("an open file")
        self._holders.append(value)
        return super().reducer_override(value)

    def _describe(self, value: Any) -> list[Any] | None:
        if isinstance(value, np.ndarray):
            return self._describe_array(value)
        if isinstance(value, np.dtype):
            return [repr(value)]
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            self._holders += [cells, value.__defaults__, value.__kwdefaults__, vars(value)]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, vars(value)]
        if is_cached_in_a_cell(value):
            return [value.__wrapped__, value.cache_parameters()]
        if isinstance(value, type):
            left_out = {*BOOKKEEPING, "__dataclass_fields__"}
            members = {name: each for name, each in vars(value).items() if name not in left_out}
            self._holders.append(members)
            return [value.__qualname__, value.__bases__, members]
        self.links.add(id(value))
        if trainable := self._objects.describe(value):
            self.trainables.append((value, trainable))
            self.links.add(_ANY_TRAINABLE)  # Models share layers and optimizers in many ways.
            return [type(value)]
        stand_in = self._objects.stand_in(value)
        return None if stand_in is None else [stand_in]

    def _describe_array(self, array: np.ndarray) -> list[Any] | None:
        self.links.add(id(memory_maps.owner_of(array)))
        if place := memory_maps.place_of(array):
            return [place]
        if type(array) not in (np.ndarray, np.memmap) or array.dtype.hasobject:
            return None
        rows, content = np.atleast_1d(array), xxhash.xxh3_128()
        step = max(1, _PIECE_BYTES * len(rows) // max(1, rows.nbytes))
        for start in range(0, len(rows) if rows.nbytes else 0, step):
            piece = np.ascontiguousarray(rows[start : start + step])
            content.update(piece.reshape(-1).view(np.uint8).data)
        return [repr(array.dtype), array.shape, content.digest()]


class _Sink:
    def __init__(self, seconds: float) -> None:
        self.hash = xxhash.xxh3_128()
        self.due_at = time.monotonic() + seconds
        self.is_late = False

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)
        if time.monotonic() > self.due_at:
            self.is_late = True
            raise TimeoutError


def is_cached_in_a_cell(value: Any) -> bool:
    """A function with `functools.cache`, whose pickle would be no more than its name."""
    return type(value) is _CACHED and value.__module__ == "__main__"


def _containers_in(holders: list[Any]) -> set[int]:
    """The ids of those that can change. pickle writes them without asking the pickler."""
    found: dict[int, Any] = {}
    level = [each for each in holders if not isinstance(each, FunctionType | type | ModuleType)]
    while level:
        inside = gc.get_referents(*level)
        kinds = {kind for kind in set(map(type, inside)) if issubclass(kind, _CONTAINERS)}
        level = [each for each in inside if type(each) in kinds] if kinds else []
        fresh = {id(each): each for each in level if id(each) not in found}
        found |= fresh
        level = list(fresh.values())
    return {key for key, each in found.items() if not isinstance(each, tuple)}


def _has_attributes(value: Any) -> bool:
    return bool(type(value).__dictoffset__)


def _is_importable(value: Any) -> bool:
    """Whether its name says what it is. Not so for a closure, or what a decorator has wrapped."""
    module = getattr(value, "__module__", None)
    if module is None or module == "__main__" or "<" in value.__qualname__:
        return False
    return isinstance(value, type) or named(module, value.__qualname__) is value
