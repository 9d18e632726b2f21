"""Objects of which each process has its own, so that a copy would be cut off from it."""

import os
import sys
from importlib import import_module
from typing import Any

# Their functions are methods of one hidden generator, which `seed` sets.
_GENERATORS = "random", "numpy.random"


def name_of(value: Any) -> tuple[str, str] | None:
    """Its module and its name there, or None for any other value."""
    if value is os.environ:
        return "os", "environ"
    if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
        for module in _GENERATORS:
            if module in sys.modules and vars(sys.modules[module]).get(name) is value:
                return module, name
    return None


def look_up(module: str, name: str) -> Any:
    return getattr(import_module(module), name)
