"""A model's layers, their settings and their wiring, without their names."""

import inspect
from contextlib import suppress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdnb.training.checkpoints import code_digests
from hvdnb.training.checkpoints.descriptions import checksum, config_of, describe
from hvdnb.training.model_state.attributes import sublayers

# A configuration has at most the names of these.
_FUNCTIONS = ("function", "activation", "recurrent_activation")


def describe_graph(model: Any) -> list[dict[str, Any]]:
    """One entry for the model, and one for each layer or operation in it at any depth."""
    parts, numbers, entries = [model], {id(model): 0}, []

    def number(part: Any) -> int:
        if id(part) not in numbers:
            numbers[id(part)] = len(parts)
            parts.append(part)
        return numbers[id(part)]

    for part in parts:
        entry: dict[str, Any] = {"class_name": type(part).__name__}
        if isinstance(part, keras.Sequential):
            entry |= {"layers": [number(layer) for layer in part.layers], **_declared_input(part)}
        elif getattr(part, "_nodes_by_depth", None):
            calls, outputs, entry["constants"] = _calls(part)
            entry["input"] = [_tensor_type(tensor) for tensor in part.inputs]
            entry["wiring"] = [[number(operation), given] for operation, given in calls]
            entry["outputs"] = outputs
        else:
            entry = _settings(part) | entry
            if isinstance(part, keras.layers.Layer):
                entry["layers"] = [number(layer) for layer in sublayers(part)]
        entries.append(entry)
    return entries


def _tensor_type(tensor: Any) -> str:
    return f"{tuple(tensor.shape[1:])} {tf.as_dtype(tensor.dtype).name}"


def _declared_input(model: Any) -> dict[str, Any]:
    """Without an Input, a Sequential model takes on the shape of the first batch that it meets."""
    with suppress(AttributeError, TypeError, ValueError):
        if model.inputs[0].shape[0] is None:
            return {"input": [_tensor_type(tensor) for tensor in model.inputs]}
    return {}


def _settings(part: Any) -> dict[str, Any]:
    config = config_of(part)
    if isinstance(part, keras.layers.Layer):
        config.pop("dtype", None)  # The same model can go on in another precision.
    else:
        reals = [name for name, value in config.items() if isinstance(value, float)]
        config["constants"] = {name: config.pop(name) for name in reals}
    for name in _FUNCTIONS:
        value = getattr(part, name, None)
        if code_digests.users_function(value) or (name == "function" and callable(value)):
            config[name] = value
    if hasattr(part, "get_vocabulary"):
        config.pop("vocabulary_size", None)
        config.pop("idf_weights", None)
        config["vocabulary"] = None
        with suppress(Exception):  # It may have none yet.
            words = [str(word) for word in part.get_vocabulary()]
            config["vocabulary"] = f"{len(words)} words, {checksum(words)}"
    if config.get("bin_boundaries") is not None:
        config.pop("num_bins", None)  # A layer that was adapted forgets it when it is loaded.
    if getattr(part, "idf_weights_const", None) is not None:
        config["idf_weights"] = np.asarray(part.idf_weights_const)
    return describe(config)


def _is_symbolic(value: Any) -> bool:
    return hasattr(value, "_keras_history")


def _source(tensor: Any) -> tuple[Any, Any, int]:
    operation, node_index, tensor_index = tensor._keras_history
    return operation, operation._inbound_nodes[node_index], tensor_index


def _arguments(operation: Any, node: Any) -> list[tuple[str, Any]]:
    """By name, however they were passed, and without those that only repeat a default."""
    if hasattr(node, "arguments"):
        args, named = node.arguments.args, node.arguments.kwargs
    else:
        args, named = node.call_args, node.call_kwargs
    parameters = inspect.signature(operation.call).parameters
    names = [name for name, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD]
    given = dict(zip(names, args, strict=False)) | {"*": list(args[len(names) :]) or None} | named
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    given["training"] = given.get("training") or None
    kept = [name for name in [*names, *sorted(set(given) - set(names))] if name in given]
    return [
        (name, given[name])
        for name in kept
        if given[name] is not defaults.get(name)
        and any(leaf is not None for leaf in tf.nest.flatten(given[name]))
    ]


def _calls(model: Any) -> tuple[list[tuple[Any, str]], str, list[Any]]:
    """Each call that leads to an output, from the outputs back, with where its inputs come from;
    the outputs; and the real numbers in those calls, which may come from the data."""
    inputs = {id(tensor): index for index, tensor in enumerate(model.inputs)}
    found: list[tuple[Any, Any]] = []
    numbers: dict[int, int] = {}
    constants = []

    def refer(value: Any) -> Any:
        if id(value) in inputs:
            return f"input {inputs[id(value)]}"
        if isinstance(value, float | np.floating | np.ndarray | tf.__internal__.EagerTensor):
            constants.append(describe(value))
            return "constant"
        if not _is_symbolic(value):
            return describe(value)
        operation, node, index = _source(value)
        if id(node) not in numbers:
            numbers[id(node)] = len(found)
            found.append((operation, node))
        return f"call {numbers[id(node)]}.{index}"

    outputs = ", ".join(map(refer, model.outputs))
    calls = []
    for operation, node in found:
        arguments = _arguments(operation, node)
        # Keras versions name the first argument of an operation differently.
        given = [
            f"{name if index else ''}{[refer(leaf) for leaf in tf.nest.flatten(value)]}"
            for index, (name, value) in enumerate(arguments)
        ]
        calls.append((operation, " ".join(given)))
    return calls, outputs, constants
