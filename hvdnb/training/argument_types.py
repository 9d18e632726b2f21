"""The types in the signatures of the public training functions."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import keras
import tensorflow as tf

# Arrays, also nested; a tf.data.Dataset, a PyDataset or a generator; or the path of TFRecords.
Data: TypeAlias = Any
Callbacks: TypeAlias = Sequence[keras.callbacks.Callback] | None
Folder: TypeAlias = str | os.PathLike[str]
# Turns one serialized record into a row.
Parse: TypeAlias = Callable[[tf.Tensor], Any] | None
Ownership: TypeAlias = Literal["same", "sharded"] | None
Verbosity: TypeAlias = Literal["auto"] | int
