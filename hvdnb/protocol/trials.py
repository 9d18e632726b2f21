"""Calls on an Optuna trial and their results, as the text of a question and its answer."""

import base64
import pickle
from typing import Any

import cloudpickle


def as_text(value: Any) -> str:
    return base64.b64encode(cloudpickle.dumps(value)).decode()


def from_text(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))
