"""Calls a tf.function again and again without TensorFlow's matching of arguments to traces, which
takes as long as the whole step of a small model."""

from typing import Any

import tensorflow as tf


class DirectCalls:
    """Takes the short way from the second call in a row with arguments of one form."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._form: Any = None
        self._trace: Any = None
        self._captures: list[Any] = []
        self.has_run = False

    def __call__(self, *arguments: Any) -> Any:
        tensors: list[Any] = []
        form = _form(arguments, tensors)
        if form is None or form != self._form or tf.config.functions_run_eagerly():
            self._form = self._trace = None
            result = self._function(*arguments)
            self._form, self.has_run = form, True
            return result
        if self._trace is None:
            trace = self._function.get_concrete_function(*arguments)
            # A callable capture has to be read anew at each call.
            is_fixed = not any(map(callable, getattr(trace, "_captured_inputs", [callable])))
            self._trace = is_fixed and hasattr(trace, "_call_flat") and trace
            self._captures = trace.captured_inputs
        if not self._trace:
            return self._function(*arguments)
        return self._trace._call_flat(tensors, self._captures)


def _form(value: Any, tensors: list[Any]) -> Any:
    """Collects the tensors in TensorFlow's order. None unless there is nothing but plain ones."""
    if isinstance(value, tf.__internal__.EagerTensor):
        tensors.append(value)
        return value.shape.as_list(), value.dtype
    if type(value) not in (tuple, list, dict):
        return None
    keys = sorted(value) if type(value) is dict else range(len(value))
    forms = [_form(value[key], tensors) for key in keys]
    return None if None in forms else (type(value), keys, forms)
