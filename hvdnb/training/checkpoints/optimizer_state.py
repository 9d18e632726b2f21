"""Saving and restoring all of a model's optimizers, also those that Keras's files leave out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from hvdnb.training.checkpoints.pairing import paired
from hvdnb.training.gradients.optimizers import (
    IS_KERAS_2,
    build,
    direct_optimizers,
    is_built,
    optimizer_variables,
    optimizers_by_path,
)
from hvdnb.training.model_state.optimizer_alignment import places_of_weights, variables_at


def rate_of(optimizer: Any) -> Any:
    """Its variable, or its schedule."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    rate = vars(optimizer).get("_learning_rate")
    return optimizer.learning_rate if rate is None else rate


def _layout(optimizer: Any, model: Any) -> dict[str, Any]:
    return {
        "class": type(optimizer).__name__,
        "weights": places_of_weights(optimizer, model),
        "shapes": [list(variable.shape) for variable in optimizer_variables(optimizer)],
    }


def read(model: Any) -> dict[str, Any]:
    records = {}
    direct = direct_optimizers(model)
    for path, optimizer in optimizers_by_path(model).items():
        records[path] = _layout(optimizer, model)
        # Keras 3 saves the direct ones. Which others are saved depends on the version.
        if IS_KERAS_2 or optimizer not in direct:
            variables = optimizer_variables(optimizer)
            records[path]["values"] = [np.asarray(variable.numpy()) for variable in variables]
    return records


@contextmanager
def restoring(model: Any, records: dict[str, Any]) -> Iterator[list[str]]:
    """Around the loading of Keras's file. Yields the paths of those that have to start afresh."""
    optimizers = optimizers_by_path(model)
    records = paired(records, optimizers)
    afresh, not_from_keras = [], []
    for path, optimizer in optimizers.items():
        record = records.get(path)
        places = record["weights"] if record else None
        if places and not is_built(optimizer) and (weights := variables_at(places, model)):
            build(optimizer, weights)
        layout = _layout(optimizer, model)
        if record and layout.items() <= record.items():
            if "values" not in record:
                continue
            for variable, value in zip(
                optimizer_variables(optimizer), record["values"], strict=True
            ):
                variable.assign(tf.cast(value, variable.dtype))
        elif is_built(optimizer):
            _reset(optimizer, model)
            if record is None or places is not None:  # Else it had not been used by then.
                afresh.append(path)
        not_from_keras += [optimizer, getattr(optimizer, "inner_optimizer", optimizer)]
    # Keras has no public way to load a file without one of its optimizers.
    for optimizer in not_from_keras:
        vars(optimizer)["load_own_variables"] = lambda store: None
    try:
        yield afresh
    finally:
        for optimizer in not_from_keras:
            vars(optimizer).pop("load_own_variables", None)


def _reset(optimizer: Any, model: Any) -> None:
    """To the state before its first step, in which not every variable is zero."""
    variables = optimizer_variables(optimizer)
    try:
        new = type(optimizer).from_config(optimizer.get_config())
        build(new, variables_at(places_of_weights(optimizer, model) or [], model))
        values = optimizer_variables(new)
    except Exception:  # The user's own optimizer or schedule may have no configuration.
        values = []
    if len(values) != len(variables):
        kept = ("learning_rate", "dynamic_scale")
        values = [v if v.name in kept else tf.zeros(v.shape, v.dtype) for v in variables]
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def never_stepped(model: Any) -> list[str]:
    """The paths of those that are in use, and yet have no step behind them."""
    return [
        path
        for path, optimizer in optimizers_by_path(model).items()
        if is_built(optimizer) and int(optimizer.iterations.numpy()) == 0
    ]
