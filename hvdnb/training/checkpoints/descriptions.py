"""Any configuration as plain data that is the same in every process, and how two differ."""

import functools
import inspect
import json
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdnb.training.checkpoints import code_digests
from hvdnb.training.model_state.attributes import VARIABLE_TYPES, is_users

# What Keras numbers anew in each run, what only matters before the first step, and what is
# described in another way: the wiring, and which layers are frozen.
_IGNORED = re.compile(
    r"name|seed|module|registered_name|shared_object_id|(build|compile)_config|.*initializer"
    r"|inbound_nodes|(input|output)_layers|trainable"
)
_PLAIN = str | int | float | None
_DEEPEST = 12
_LONGEST = 64
_SHOWN = 70


class Difference(NamedTuple):
    """The first place where two descriptions part, and what each has there."""

    keys: tuple[str, ...]
    old: Any
    new: Any

    def sentence(self, subject: str) -> str:
        if self.keys[-1:] == (code_digests.KEY,):
            return f"the code of {' '.join([subject, *self.keys[:-1]])} has changed"
        subject = " ".join([subject, *self.keys])
        return f"{subject} was {_shown(self.old)} and is now {_shown(self.new)}"


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        value = value.get("class_name") or value.get("function") or value
    text = value if isinstance(value, str) else repr(value)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."


def checksum(value: Any) -> str:
    return f"checksum {zlib.crc32(json.dumps(value, default=str).encode()):08x}"


def config_of(value: Any) -> dict[str, Any]:
    try:
        return dict(value.get_config())
    except Exception:  # The user's own may be missing, or fail in any way.
        return {}


def describe(value: Any, depth: int = 0) -> Any:
    inner = functools.partial(describe, depth=depth + 1)
    if isinstance(value, str):
        return re.sub(r" at 0x[0-9a-f]+", "", value)
    if isinstance(value, float):
        # Keras keeps many settings in 32 bits, and saves them from there.
        return float(f"{value:.6g}") if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int):
        return value
    if depth > _DEEPEST or isinstance(value, (*VARIABLE_TYPES, keras.layers.Layer)):
        return type(value).__name__
    if isinstance(value, np.ndarray | np.generic) or (
        tf.is_tensor(value) and hasattr(value, "numpy")
    ):
        return inner(np.asarray(value).tolist())
    if isinstance(value, Mapping):
        return _describe_mapping(value, depth)
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=str)
    if isinstance(value, list | tuple):
        items = list(map(inner, value))
        is_long = len(items) > _LONGEST and not isinstance(items[0], dict)
        return f"{len(items)} values, {checksum(items)}" if is_long else items
    if isinstance(value, bytes | slice | range | tf.DType | tf.TensorShape | np.dtype):
        return str(value)
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, sorted(value.keywords.items())])
    if function := code_digests.users_function(value):
        return _describe_function(function, depth)
    if inspect.isroutine(value) or isinstance(value, type):
        return {"function": getattr(value, "__name__", "")}
    return _describe_object(value, depth)


def _describe_mapping(mapping: Mapping[Any, Any], depth: int) -> Any:
    kind = mapping.get("class_name")
    if isinstance(kind, str) and kind == "__lambda__":
        return "lambda"  # Keras's dump of it has the name of the cell's file.
    if isinstance(kind, str) and kind in ("__tuple__", "__numpy__", "__tensor__"):
        return describe(mapping.get("config", {}).get("value", mapping.get("items")), depth + 1)
    return {
        str(key): describe(value, depth + 1)
        for key, value in mapping.items()
        if isinstance(key, str | int) and not _IGNORED.fullmatch(str(key))
    }


def _describe_function(function: Any, depth: int) -> dict[str, Any]:
    described = {
        "function": "your own",
        code_digests.KEY: code_digests.with_helpers(function),
        "defaults": describe(function.__defaults__, depth + 1),
    }
    for name, value in code_digests.surroundings(function).items():
        items = value if isinstance(value, list | tuple) and value else [value]
        is_constant = all(isinstance(item, _PLAIN | np.generic | np.ndarray) for item in items)
        if is_constant and not name.startswith("__"):
            described[f"value {name}"] = describe(value, depth + 1)
    return described


def _describe_object(value: Any, depth: int) -> dict[str, Any]:
    config = config_of(value)
    if is_users(type(value)) and callable(value):
        # A loss or a schedule often leaves its own arguments out of its configuration.
        named = getattr(value, "__dict__", {}).items()
        config = {k: v for k, v in named if k[0] != "_" and isinstance(v, _PLAIN)} | config
        methods = code_digests.methods_of(type(value))
        for name in {"call", "__call__"} & set(methods):
            config[name] = {code_digests.KEY: code_digests.with_helpers(methods[name])}
    return {"class_name": type(value).__name__, **_describe_mapping(config, depth)}


def _differences(old: Any, new: Any, keys: tuple[str, ...]) -> Iterator[Difference]:
    if isinstance(old, dict) and isinstance(new, dict):
        if old.get("class_name") != new.get("class_name"):
            yield Difference(keys, old, new)
            return
        # Another Keras version may add settings, so only common ones are compared.
        for key in old:
            if key in new:
                yield from _differences(old[key], new[key], (*keys, key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for one, other in zip(old, new, strict=True):
            if found := next(_differences(one, other, keys), None):
                yield Difference(keys, old, new) if found.keys == keys else found
                return
    elif old != new:
        yield Difference(keys, old, new)


def differences(old: Any, new: Any) -> list[Difference]:
    return list(_differences(old, new, ()))
