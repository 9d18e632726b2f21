"""Making the ranks' copies of a model equal, and checking that they are."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf

from hvdnb.config.values import name_ranks
from hvdnb.errors import HvdnbError, UsageError
from hvdnb.internals.keras import all_layers
from hvdnb.protocol.events import FittedModel
from hvdnb.training import process_sets, settings
from hvdnb.training.data import hashing
from hvdnb.training.gradients import replicated
from hvdnb.training.gradients.optimizers import (
    IS_KERAS_2,
    IS_SPLIT,
    direct_optimizers,
    optimizer_variables,
    optimizers_of,
    reducer_of,
    sharding_of,
)
from hvdnb.training.gradients.reduction import variable_key
from hvdnb.training.model_state import rounding
from hvdnb.training.model_state.layer_constants import LEARNED, Constant, constants_of
from hvdnb.training.model_state.optimizer_alignment import build_alike
from hvdnb.training.process_sets import EVERYONE
from hvdnb.training.step.steps import forget_traces
from hvdnb.training.step.tracing import collective, on_the_wire
from hvdnb.worker import exchange
from hvdnb.worker.context import note, worker


def _is_seed(variable: Any) -> bool:
    return getattr(variable, "name", "") == "seed_generator_state"


def name_of(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name


def weights_of(model: Any) -> list[Any]:
    try:
        return list(model.weights)
    except ValueError:  # Keras 2 refuses to list the weights of an unbuilt model.
        return []


def is_compiled(model: Any) -> bool:
    return bool(getattr(model, "compiled", False) or getattr(model, "_is_compiled", False))


def shared_weights(model: Any, local: Iterable[Any] = ()) -> list[Any]:
    own = set(map(variable_key, local))
    for reducer in filter(None, map(reducer_of, optimizers_of(model))):
        own.update(reducer.local_variables)
    return [weight for weight in weights_of(model) if variable_key(weight) not in own]


def digest(variable: Any) -> int:
    return hashing.array_digest(tf.convert_to_tensor(variable))


def broadcast_variables(
    variables: Iterable[Any], root_rank: int, process_set: Any = EVERYONE, inplace: bool = False
) -> None:
    """Gives every rank the values of `root_rank`. Random states stay, so dropout still differs."""
    for variable in variables:
        value = tf.convert_to_tensor(variable)
        if _is_seed(variable) or value.dtype == tf.string:
            continue
        wire = on_the_wire(value)
        received = collective(hvd.broadcast, wire, root_rank=root_rank, process_set=process_set)
        variable.assign(tf.cast(received, value.dtype))


def _different_model(rank: int, first: int) -> UsageError:
    return UsageError(
        f"Rank {rank} holds a different model or optimizer than rank {first}. Build and compile "
        "the same one on every rank; if its size comes from a vocabulary, use hvdnb.adapt. "
        + settings.HOW_TO_SWEEP
    )


def _differing(variables: Sequence[Any], process_set: Any = EVERYONE) -> dict[int, list[int]]:
    """For the position of each variable that differs: the ranks that differ from the first."""
    own = [(tuple(variable.shape), digest(variable)) for variable in variables]
    first, *others = tables = process_sets.gather(own, process_set)
    for rank, table in zip(process_set.ranks, tables, strict=True):
        if [shape for shape, _ in table] != [shape for shape, _ in first]:
            raise _different_model(rank, process_set.ranks[0])
    differences = {
        position: [
            r for r, t in zip(process_set.ranks[1:], others, strict=True) if t[position] != entry
        ]
        for position, entry in enumerate(first)
    }
    return {position: ranks for position, ranks in differences.items() if ranks}


def broadcast_model(
    model: Any, root: int = 0, process_set: Any = EVERYONE, local: Iterable[Any] = ()
) -> None:
    """Weights and optimizer state, which a failed fit may have left different."""
    optimizers = build_alike(model, process_set)
    for optimizer in optimizers:
        if (sharded := sharding_of(optimizer)) and sharded.is_split:
            raise UsageError(IS_SPLIT)
        if reducer := reducer_of(optimizer):
            reducer.forget_passes()
    variables = shared_weights(model, local)
    own = {variable_key(w) for w in weights_of(model)} - set(map(variable_key, variables))
    # An optimizer's slots are named after their weights.
    own_slots = tuple(
        name_of(w).replace("/", "_") for w in weights_of(model) if variable_key(w) in own
    )
    for optimizer in optimizers:
        variables += [v for v in optimizer_variables(optimizer) if not v.name.startswith(own_slots)]
    changed = [variables[position] for position in _differing(variables, process_set)]
    broadcast_variables(changed, root, process_set)


def before_training(model: Any) -> None:
    """On all ranks, so that one that dies in the fit can be given what the cell has made so far."""
    trained = [weight for weight in shared_weights(model) if weight.trainable]
    replicated.note_update(trained, is_shared=True)  # A trace from an earlier fit does not.
    if (census := worker().census) and not worker().trial:
        census.take_before_training(exchange.gather)


def seed_states(model: Any) -> list[Any]:
    return [] if IS_KERAS_2 else [variable for variable in model.variables if _is_seed(variable)]


def spread_seeds(model: Any, process_set: Any = EVERYONE) -> None:
    """Derives each rank's random states from the first rank's: different, yet reproducible."""
    states = seed_states(model)
    first = process_sets.gather([state.numpy() for state in states], process_set)[0]
    for state, value in zip(states, first, strict=False):
        if offset := process_set.ranks.index(hvd.rank()):
            state.assign(_seed_for(value, offset))


def shift_copied_seeds(model: Any, source: int) -> None:
    """A rank that has a copy of another's model gets the random states that were its own."""
    states = seed_states(model)
    theirs = exchange.broadcast([state.numpy() for state in states], source)
    for state, value in zip(states, theirs, strict=True):
        if np.array_equal(state.numpy(), value):
            state.assign(_seed_for(value, hvd.rank() - source))


def _seed_for(state: np.ndarray, ranks_further: int) -> list[int]:
    return [(int(state[0]) + 1_000_003 * ranks_further) % 2**31, state[1]]


def average_statistics(model: Any, has_trained: bool = True, process_set: Any = EVERYONE) -> None:
    """Evens out non-trainable state, such as batch-norm statistics."""
    rounding.even_out(shared_weights(model), process_set)
    statistics = [weight for weight in shared_weights(model) if not weight.trainable]
    changed = [statistics[position] for position in _differing(statistics, process_set)]
    if not changed:
        return
    everyone = process_sets.gather(
        (has_trained, [variable.numpy() for variable in changed]), process_set
    )
    # Equal weights make the result the same however often this is done on the way.
    weights = [trained for trained, _ in everyone] if any(t for t, _ in everyone) else None
    for variable, *values in zip(changed, *(values for _, values in everyone), strict=True):
        is_float = tf.as_dtype(variable.dtype).is_floating
        mean = np.average(values, axis=0, weights=weights) if is_float else values[0]
        variable.assign(np.asarray(mean, values[0].dtype))


def _shared_layers(model: Any) -> list[Any]:
    shared = set(map(id, shared_weights(model)))
    own = {id(weight) for weight in weights_of(model)} - shared
    layers = all_layers(model)
    if not own:
        return list(layers)
    return [layer for layer in layers if own.isdisjoint(map(id, weights_of(layer)))]


def _differing_constants(owners: list[Any]) -> list[tuple[Constant, list[int]]]:
    """Each with the ranks that differ from rank 0."""
    own = constants_of(owners)
    kinds = [type(owner).__name__ for owner in owners]
    everyone = exchange.gather((kinds, {key: constant.digest for key, constant in own.items()}))
    for rank, (other_kinds, _) in enumerate(everyone):
        if other_kinds != everyone[0][0]:
            raise _different_model(rank, 0)
    tables = [table for _, table in everyone]
    common = [key for key in tables[0] if all(key in table for table in tables)]
    found = (
        (own[key], [rank for rank, table in enumerate(tables) if table[key] != tables[0][key]])
        for key in common
    )
    return [(constant, ranks) for constant, ranks in found if ranks]


def _take_first_ranks(model: Any, constants: list[Constant]) -> None:
    if constants:
        values = exchange.broadcast([each.packed() for each in constants if worker().rank == 0])
        for constant, value in zip(constants, values, strict=True):
            constant.replace(value)
        forget_traces(model)


def _note_learned(model: Any, constants: list[Constant]) -> None:
    names = ", ".join(dict.fromkeys(repr(constant.owner.name) for constant in constants))
    note(
        f"in {model.name!r}, the ranks hold different vocabularies or statistics for {names}; "
        "rank 0's are used. hvdnb.adapt(layer, data) gives those of all the data."
    )


def align_constants(model: Any, of_training: bool = True) -> None:
    """Before a fit: gives all ranks rank 0's function, and perhaps its optimizers' settings."""
    if worker().size == 1:
        return
    owners, replaced = _shared_layers(model), []
    if of_training:
        optimizers = direct_optimizers(model)
        optimizers += filter(None, [getattr(each, "inner_optimizer", None) for each in optimizers])
        owners += [*optimizers, *_same_losses(model)]
        rates: list[Any] = [getattr(optimizer, "learning_rate", None) for optimizer in optimizers]
        first, *others = exchange.gather([float(r.numpy()) for r in rates if hasattr(r, "assign")])
        if first and any(other != first for other in others):
            replaced.append(f"the learning rate ({first[0]:g} on rank 0)")
    constants = [constant for constant, _ in _differing_constants(owners)]
    if learned := [constant for constant in constants if constant.attribute in LEARNED]:
        _note_learned(model, learned)
    # Like a weight, a variable starts from rank 0's value without a word.
    replaced += [
        constant.name
        for constant in constants
        if constant.attribute not in LEARNED and not isinstance(constant.value, tf.Variable)
    ]
    if replaced:
        settings.note_replaced(replaced)
    _take_first_ranks(model, constants)


def _same_losses(model: Any) -> list[Any]:
    """Those that have settings. A compiled loss cannot be replaced by another."""
    losses = tf.nest.flatten(getattr(model, "loss", None))
    names = [loss if isinstance(loss, str) else getattr(loss, "__name__", "") for loss in losses]
    weights = getattr(getattr(model, "_compile_loss", None), "_user_loss_weights", None)
    numbers = [weight for weight in tf.nest.flatten(weights) if isinstance(weight, int | float)]
    if len(set(exchange.gather((*names, *numbers)))) > 1:
        raise UsageError(f"The ranks have compiled different losses. {settings.HOW_TO_SWEEP}")
    return [loss for loss in losses if isinstance(loss, keras.losses.Loss)]


@contextmanager
def first_ranks_model(model: Any, is_quiet: bool = False) -> Iterator[None]:
    """Inside the block all ranks compute rank 0's function. Afterwards each has its own again."""
    if worker().size == 1:
        yield
        return
    weights = shared_weights(model)
    rounding.even_out(weights, EVERYONE)
    changed = [weights[position] for position in _differing(weights)]
    constants = [constant for constant, _ in _differing_constants(_shared_layers(model))]
    learned = [constant for constant in constants if constant.attribute in LEARNED]
    if learned and not is_quiet:
        _note_learned(model, learned)
    elif (changed or constants) and not is_quiet:
        note(f"the ranks hold different weights of {model.name!r}; rank 0's are used.")
    own_weights = [weight.numpy() for weight in changed]
    own_constants = [constant.packed() for constant in constants]
    try:
        broadcast_variables(changed, 0)
        _take_first_ranks(model, constants)
        yield
    finally:
        for weight, value in zip(changed, own_weights, strict=True):
            weight.assign(value)
        for constant, value in zip(constants, own_constants, strict=True):
            constant.replace(value)
        if constants:
            forget_traces(model)


def check_sync(model: keras.Model) -> None:
    """Raises unless the model computes the same function on all ranks. Call it on every rank.

    Its weights, vocabularies, adapted statistics and settings must be bit-identical.
    """
    worker()
    weights = shared_weights(model)
    rounding.even_out(weights, EVERYONE)
    differences = [(name_of(weights[place]), ranks) for place, ranks in _differing(weights).items()]
    constants = _differing_constants(_shared_layers(model))
    differences += [(constant.name, ranks) for constant, ranks in constants]
    if differences:
        lines = [f"  {name}: {name_ranks(ranks)}" for name, ranks in differences]
        lines[10:] = [f"  and {len(lines) - 10} more"] if len(lines) > 10 else []
        remedy = (
            "Train with hvdnb.fit or hvd.DistributedOptimizer. "
            "hvd.broadcast_variables(model.weights, 0) makes weights equal again."
        )
        if constants:
            remedy += " Adapt layers with hvdnb.adapt, and build them alike on every rank."
        heading = f"These weights of {model.name!r} differ from rank 0's:"
        raise HvdnbError("\n".join([heading, *lines, remedy]))


def record_fit(model: Any, cause: str, remark_if_equal: str = "") -> None:
    """For the drift guard. The notebook compares, as other ranks may never get here."""
    if worker().size > 1 and not worker().spec.no_drift_check:
        constants = constants_of(_shared_layers(model))
        total = hashing.digest(
            [digest(weight) for weight in shared_weights(model)],
            sorted((key, constant.digest) for key, constant in constants.items()),
        )
        worker().fitted.append(FittedModel(model.name, str(total), cause, remark_if_equal))
