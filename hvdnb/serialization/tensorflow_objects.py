"""Pickles the TensorFlow objects that models hold, and that TensorFlow itself cannot pickle."""

import functools
import sys
from importlib import import_module
from typing import Any


def reduce(value: Any, is_in_model: bool) -> Any:
    """None for any other value."""
    if not str(type(value).__module__).startswith("tensorflow."):
        return None
    tf = sys.modules["tensorflow"]
    if is_in_model:
        if tf.is_symbolic_tensor(value):
            # A finished trace has left it in an attribute, and it is of no use here either.
            return type(None), ()
        if isinstance(value, tf.Variable):
            return _variable(tf, value)
        if isinstance(value, tf.distribute.Strategy | type(tf.distribute.get_strategy())):
            return _current_strategy, ()
    if type(value) is tf.lookup.StaticHashTable:
        if value.size() == 0:  # As before `adapt`. Such a table cannot be exported.
            return type(value), (value._initializer, value._default_value)
        return _static_table, (*value.export(), value._default_value)
    if type(value) is tf.lookup.experimental.MutableHashTable:
        return _mutable_table, (*value.export(), value._default_value)
    if isinstance(value, tf.types.experimental.PolymorphicFunction):
        return without_traces(value)
    return None


def _variable(tf: Any, variable: Any) -> Any:
    if hasattr(variable, "distribute_strategy") and variable.distribute_strategy:
        # This rank's copy, since reading the whole can be a collective.
        variable = variable.distribute_strategy.experimental_local_results(variable)[0]
    name = variable.name.rpartition(":")[0]
    options = {"name": name, "dtype": variable.dtype, "shape": variable.shape}
    options |= {"trainable": variable.trainable, "constraint": variable.constraint}
    options |= {"aggregation": variable.aggregation}
    return _new_variable, (variable.numpy(), options)


def _new_variable(value: Any, options: dict[str, Any]) -> Any:
    return import_module("tensorflow").Variable(value, **options)


def _current_strategy() -> Any:
    return import_module("tensorflow").distribute.get_strategy()


def _static_table(keys: Any, values: Any, default: Any) -> Any:
    lookup = import_module("tensorflow").lookup
    return lookup.StaticHashTable(lookup.KeyValueTensorInitializer(keys, values), default)


def _mutable_table(keys: Any, values: Any, default: Any) -> Any:
    lookup = import_module("tensorflow").lookup
    table = lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table


def without_traces(function: Any) -> Any:
    """Without its traces, which the other side makes anew."""
    python = function.python_function
    if getattr(python, "__name__", "") == "restored_function_body":
        raise TypeError("a function that was loaded from a SavedModel has no Python code")
    options = {
        "input_signature": function.input_signature,
        "jit_compile": function._jit_compile,
        "autograph": function._autograph,
        "reduce_retracing": function._reduce_retracing,
    }
    return functools.partial(_new_function, **options), (python,)


def _new_function(python: Any, **options: Any) -> Any:
    return import_module("tensorflow").function(python, **options)
