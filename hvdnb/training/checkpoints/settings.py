"""How a model is trained, apart from what it is: a fit may go on with other settings."""

from collections import Counter
from typing import Any, NamedTuple

import keras

from hvdnb.internals.keras import all_layers
from hvdnb.training.checkpoints import code_digests, optimizer_state
from hvdnb.training.checkpoints.descriptions import config_of, describe, differences
from hvdnb.training.data import pipeline_digest
from hvdnb.training.data.array_feed import ArrayFeed
from hvdnb.training.data.dataset_feed import DatasetFeed
from hvdnb.training.data.feeds import Feed
from hvdnb.training.data.record_feed import RecordFeed
from hvdnb.training.gradients.optimizers import optimizers_by_path, reducer_of
from hvdnb.training.model_state.attributes import is_users
from hvdnb.worker import exchange
from hvdnb.worker.context import worker

# They play no part in a step.
_IDLE_METHODS = ("__init__", "__repr__", "build", "compile", "from_config", "get_config", "summary")
# What follows this in a name says when the setting can be compared, and is not shown.
_ONLY_WITH = " | "


class Arguments(NamedTuple):
    """Those of `hvdnb.fit` that decide what a run learns."""

    # The training data, and any validation data.
    feeds: list[Feed]
    shuffle: bool
    class_weight: dict[int, float] | None
    steps_per_epoch: int | None
    validation_split: float
    warmup_epochs: float


def describe_arguments(given: Arguments) -> dict[str, Any]:
    """A collective. By the words that a message uses; what is not known is never compared."""
    class_weight = sorted((int(k), float(v)) for k, v in (given.class_weight or {}).items())
    settings = {
        "shuffle": given.shuffle,
        "class_weight": describe(class_weight or None),
        "validation_split": describe(given.validation_split or 0),
        "warmup_epochs": describe(given.warmup_epochs),
        _on_these_workers("steps_per_epoch"): describe(given.steps_per_epoch or None),
    }
    feed = given.feeds[0]
    if isinstance(feed, ArrayFeed | RecordFeed):
        settings[_on_these_workers("batch_size")] = feed.batch_size
    elif feed.steps is not None:
        settings[_on_these_workers("the number of steps in a pass")] = feed.steps
    for name, feed in zip(("the data", "the validation data"), given.feeds, strict=False):
        settings |= _data(name, feed)
    return settings


def describe_model(model: Any) -> dict[str, Any]:
    return _losses(model) | _optimizers(model) | _layers(model)


def changes(began: dict[str, Any], saved: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """A sentence for each setting that is neither as the run began nor as it was saved."""
    sentences = {}
    for name, value in now.items():
        found = differences(saved[name], value) if name in saved else []
        if found and (name not in began or differences(began[name], value)):
            subject = name.partition(_ONLY_WITH)[0]
            sentences[name] = "; ".join(each.sentence(subject) for each in found)
    return sentences


def _on_these_workers(name: str) -> str:
    """For what the same cell may work out differently on another number of workers."""
    return f"{name}{_ONLY_WITH}{worker().size}"


def _data(name: str, feed: Feed) -> dict[str, Any]:
    digests = exchange.gather(0 if feed.whole and worker().rank else feed.own_digest())
    rows, checksum = f"the number of rows in {name}", f"the checksum of {name}"
    # Parts may be padded to one length, and a pipeline may drop the remainder of its batches.
    if not feed.whole:
        checksum = _on_these_workers(checksum)
    if not (feed.whole and isinstance(feed, ArrayFeed)):
        rows = _on_these_workers(rows)
    known: dict[str, Any] = {} if feed.rows is None else {rows: int(feed.rows)}
    if None not in digests:
        # Each kind of input has its own kind of checksum.
        known[f"{checksum}{_ONLY_WITH}{type(feed).__name__}"] = f"{sum(digests) % 2**32:08x}"
    if isinstance(feed, DatasetFeed) and worker().rank == 0:
        functions = pipeline_digest.functions_digest(feed.dataset)
        if functions is not None:
            key = _on_these_workers(f"the checksum of the functions in {name}")
            known[key] = f"{functions % 2**32:08x}"
    return known


def _losses(model: Any) -> dict[str, Any]:
    compiled = vars(model).get("_compile_loss") or vars(model).get("compiled_loss")
    outputs = list(getattr(model, "output_names", None) or ())

    def in_order(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if set(value) <= set(outputs):  # Keras may have numbered these names.
            return [value.get(name) for name in outputs]
        return sorted(value.items(), key=lambda item: str(item[0]))

    return {
        "the loss": describe(in_order(getattr(model, "loss", None))),
        "loss_weights": describe(in_order(getattr(compiled, "_user_loss_weights", None))),
    }


def _optimizers(model: Any) -> dict[str, Any]:
    described = {}
    for path, outer in optimizers_by_path(model).items():
        optimizer = getattr(outer, "inner_optimizer", outer)
        config = config_of(optimizer)
        rate = optimizer_state.rate_of(optimizer)
        config["learning_rate"] = "a number" if hasattr(rate, "assign") else rate
        config["backward_passes_per_step"] = getattr(
            reducer_of(outer), "backward_passes_per_step", 1
        )
        described[f"the {path}'s"] = describe(config)
    return described


def _layers(model: Any) -> dict[str, Any]:
    described: dict[str, Any] = {}
    frozen, precisions, counts = [], set(), Counter[str]()
    for layer in all_layers(model):
        if isinstance(layer, keras.metrics.Metric | keras.layers.InputLayer):
            continue
        kind = type(layer).__name__
        counts[kind] += 1
        precisions.add(layer.dtype_policy.name)
        if not layer.trainable:
            frozen.append(f"{kind} {counts[kind]}")
        if is_users(type(layer)):
            if counts[kind] == 1:
                described |= _methods(type(layer))
            name = kind if counts[kind] == 1 else f"{kind} {counts[kind]}"
            described |= {f"{name}.{key}": value for key, value in _held_functions(layer).items()}
    described["the set of frozen layers"] = ", ".join(frozen) or "empty"
    described["the precision"] = " and ".join(sorted(precisions))
    return described


def _methods(cls: type) -> dict[str, Any]:
    described = {f"{cls.__name__}.{name}": {code_digests.KEY: 0} for name in ("call", "train_step")}
    for name, function in code_digests.methods_of(cls).items():
        if name not in _IDLE_METHODS:
            digest = code_digests.with_helpers(function)
            described[f"{cls.__name__}.{name}"] = {code_digests.KEY: digest}
    return described


def _held_functions(layer: Any) -> dict[str, Any]:
    """Such as the loss that a custom step keeps for itself."""
    return {
        name: describe(value)
        for name, value in vars(layer).items()
        if not (name.startswith("_") or name == "loss" or hasattr(type(layer), name))
        and not name.startswith(("train_", "test_", "predict_"))  # Keras keeps its traces there.
        and (isinstance(value, keras.losses.Loss) or code_digests.users_function(value))
    }
