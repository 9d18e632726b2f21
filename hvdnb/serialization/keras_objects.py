"""Recognises the objects of Keras 3 and Keras 2, without loading either."""

import functools
from typing import Any

_KINDS = {
    *("Operation", "Layer", "Metric", "Loss", "Variable", "KerasTensor", "SeedGenerator"),
    *("BaseOptimizer", "_BaseOptimizer", "LearningRateSchedule"),
    *("Initializer", "Regularizer", "Constraint"),
}


def keras_bases(value: Any) -> dict[str, str]:
    """For each of Keras's classes that the value is an instance of, by name: its library."""
    cls: Any = type(value)
    return _bases_of(cls)


@functools.lru_cache(maxsize=1024)
def _bases_of(cls: type) -> dict[str, str]:
    libraries = {base.__name__: str(base.__module__).partition(".")[0] for base in cls.__mro__}
    return {
        name: library for name, library in libraries.items() if library in ("keras", "tf_keras")
    }


def is_a(value: Any, *kinds: str) -> bool:
    bases = keras_bases(value)
    return any(kind in bases for kind in kinds)


def is_keras_object(value: Any) -> bool:
    return is_a(value, *_KINDS) and not isinstance(value, tuple)  # One of Keras's is named Loss.


def library_of(value: Any) -> str:
    return next(iter(keras_bases(value).values()))


def is_keras_2(value: Any) -> bool:
    return library_of(value) == "tf_keras"


def own_attributes(value: Any) -> dict[str, Any]:
    """Without what training on a worker has attached, which belongs to that worker."""
    attributes = vars(value)
    attached = {"register_local_var"} if "_hvdnb_reducer" in attributes else set()
    return {
        name: attribute
        for name, attribute in attributes.items()
        if not name.startswith("_hvdnb_") and name not in attached
    }
