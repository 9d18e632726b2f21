"""Builds an optimizer on the weights that another rank, or a saved run, has built it on."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hvdnb.training import process_sets
from hvdnb.training.gradients.optimizers import (
    IS_KERAS_2,
    build,
    direct_optimizers,
    is_built,
    optimizers_by_path,
)
from hvdnb.training.gradients.reduction import variable_key
from hvdnb.training.model_state import attributes
from hvdnb.training.model_state.attributes import VARIABLE_TYPES


def _reachable_variables(model: Any) -> list[Any]:
    """The weights, and then the variables that Keras does not track."""
    values = (held.value for held in attributes.walk(model))
    others = [value for value in values if isinstance(value, VARIABLE_TYPES)]
    weights = []
    with suppress(ValueError):  # Keras 2 refuses to list the weights of an unbuilt model.
        weights = model.weights
    return list({variable_key(variable): variable for variable in [*weights, *others]}.values())


def places_of_weights(optimizer: Any, model: Any) -> list[int] | None:
    """Which of the model's variables it was built on. None if not built, empty if not known."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if not is_built(optimizer):
        return None
    variables = _reachable_variables(model)
    if IS_KERAS_2:
        places = {optimizer._var_key(v): place for place, v in enumerate(variables)}
        keys = list(getattr(optimizer, "_index_dict", ()))
    else:
        places = {variable_key(v): place for place, v in enumerate(variables)}
        keys = list(map(variable_key, optimizer._trainable_variables))
    return [places[key] for key in keys] if all(key in places for key in keys) else []


def variables_at(places: Sequence[int], model: Any) -> list[Any]:
    """The reverse of `places_of_weights`. Empty if the model lacks one of them."""
    variables = _reachable_variables(model)
    return [variables[place] for place in places] if max(places, default=0) < len(variables) else []


def build_alike(model: Any, process_set: Any) -> list[Any]:
    """Builds each optimizer as some rank has built it. Returns those that all ranks have."""
    optimizers = optimizers_by_path(model)
    own = {path: places_of_weights(optimizer, model) for path, optimizer in optimizers.items()}
    everyone = process_sets.gather(own, process_set)
    # Keys may be names that Keras has numbered otherwise on another rank.
    if all(len(table) == len(own) for table in everyone):
        everyone = [dict(zip(own, table.values(), strict=True)) for table in everyone]
    direct = direct_optimizers(model)
    common = []
    for path, optimizer in optimizers.items():
        # A part that only one rank has loaded from a file brings an optimizer that others lack.
        if optimizer not in direct and not all(path in table for table in everyone):
            continue
        common.append(optimizer)
        built = [table[path] for table in everyone if table.get(path) is not None]
        if built and not is_built(optimizer):
            build(optimizer, variables_at(built[0], model) or model.trainable_weights)
    return common
