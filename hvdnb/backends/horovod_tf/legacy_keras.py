"""Makes `import keras` give Keras 2, which is installed as `tf_keras`."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class _Alias:
    """An import hook: `keras.layers` is the very module `tf_keras.layers`."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_alias = name.partition(".")[0] == "keras" and find_spec(f"tf_{name}")
        return ModuleSpec(name, self) if is_alias else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"tf_{module.__name__}")


def serve_keras_2_as_keras() -> None:
    import tensorflow  # noqa: F401 (it looks for the real `keras` folder as it loads)

    for name in [name for name in sys.modules if name.partition(".")[0] == "keras"]:
        del sys.modules[name]
    sys.meta_path.insert(0, _Alias())
