"""What callbacks have seen so far, which they forget when a fit begins."""

from collections.abc import Sequence
from typing import Any

import keras

# Where EarlyStopping, ReduceLROnPlateau and ModelCheckpoint keep it.
_NAMES = ("wait", "best", "best_epoch", "cooldown_counter", "best_weights")


def read(callbacks: Sequence[Any]) -> dict[str, Any]:
    return {
        key: {name: vars(callback)[name] for name in _NAMES if name in vars(callback)}
        for key, callback in _keyed(callbacks).items()
    }


def restore(callbacks: Sequence[Any], saved: dict[str, Any]) -> None:
    for key, callback in _keyed(callbacks).items():
        vars(callback).update(saved.get(key, {}))


def keep_logs(callbacks: Sequence[Any]) -> None:
    """A resumed fit adds to the lines of the epochs before it."""
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.CSVLogger):
            callback.append = True


def _keyed(callbacks: Sequence[Any]) -> dict[str, Any]:
    """By class and count, which holds although only rank 0 has the writing callbacks."""
    keyed: dict[str, Any] = {}
    for callback in callbacks:
        name = type(callback).__name__
        keyed[f"{name} {sum(key.startswith(f'{name} ') for key in keyed)}"] = callback
    return keyed
