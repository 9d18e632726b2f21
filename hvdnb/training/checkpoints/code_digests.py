"""Checksums of what Python code does, whichever cell, file or process it was compiled in."""

import dis
import inspect
import sys
import zlib
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from hvdnb.training.model_state.attributes import is_users

# Bytecode changes with Python's version, and what is under different keys is not compared.
KEY = f"code in Python {sys.version_info.major}.{sys.version_info.minor}"
# The compiler chooses these by what surrounds a function.
_LEFT_OUT = ("COPY_FREE_VARS", "EXTENDED_ARG", "NOP", "PUSH_NULL", "RESUME")
_ALIKE = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_DEREF": "LOAD_GLOBAL"}


def _instructions(code: CodeType) -> Iterator[Any]:
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if instruction.opname in _LEFT_OUT:
            continue
        if isinstance(value, CodeType):
            value = list(_instructions(value))
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        elif instruction.opcode in dis.hasjrel:
            value = None
        elif instruction.opcode in dis.haslocal:
            value = instruction.arg  # A variable's name does not matter.
        yield _ALIKE.get(instruction.opname, instruction.opname), value


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _global_names(instruction.argval)


def users_function(value: Any) -> FunctionType | None:
    """What the user wrote, from inside any method, `tf.function` or other decorator."""
    if inspect.isroutine(value) or hasattr(type(value), "python_function"):
        function = inspect.unwrap(getattr(value, "__func__", value))
        # A lambda that Keras has loaded counts as one of Keras's own module.
        if isinstance(function, FunctionType) and (
            is_users(function) or function.__name__ == "<lambda>"
        ):
            return function
    return None


def surroundings(function: FunctionType) -> dict[str, Any]:
    """The values that it takes from its closure and its module."""
    code, known = function.__code__, function.__globals__
    values = {name: known[name] for name in _global_names(code) if name in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    return values


def digest(function: FunctionType) -> int:
    return zlib.crc32(repr(list(_instructions(function.__code__))).encode())


def with_helpers(function: FunctionType) -> int:
    """Also covers the functions of the same module that it calls."""
    functions = [function]
    for each in functions:
        for helper in map(users_function, surroundings(each).values()):
            if helper and helper.__module__ == function.__module__ and helper not in functions:
                functions.append(helper)
    return zlib.crc32(repr(list(map(digest, functions))).encode())


def methods_of(cls: type) -> dict[str, FunctionType]:
    """Those that the user wrote."""
    methods = {}
    for base in filter(is_users, reversed(cls.__mro__)):
        for name, value in vars(base).items():
            if function := users_function(value):
                methods[name] = function
    return methods
