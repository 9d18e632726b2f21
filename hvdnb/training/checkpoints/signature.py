"""Whether a checkpoint is of this model."""

import json
import random
import re
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from hvdnb.internals.keras import all_layers
from hvdnb.training.checkpoints import files
from hvdnb.training.checkpoints.descriptions import Difference, config_of, differences
from hvdnb.training.checkpoints.graph import describe_graph
from hvdnb.training.gradients.optimizers import direct_optimizers
from hvdnb.training.model_state.attributes import is_users
from hvdnb.training.model_state.layer_constants import LEARNED

Graph = list[dict[str, Any]]
_WIRING = ("wiring", "outputs", "layers")
# Settings that come from the data or belong to the loss. With others it is still this model.
_TUNABLE = re.compile(
    "|".join([*LEARNED, "vocabulary|constants|defaults|value .*|.*_(regularizer|constraint)"])
)


def outline(model: Any) -> dict[str, Any]:
    """Shapes, classes and plain settings, which every checkpoint of format 1 has."""
    layers = []
    for layer in all_layers(model):
        plain = {
            key: value
            for key, value in config_of(layer).items()
            if isinstance(value, str | int | float | tuple) and key not in ("name", "seed")
        }
        try:
            plain = json.loads(json.dumps(plain, default=str))
        except (TypeError, ValueError):
            plain = {}
        layers.append([type(layer).__name__, plain])
    return {
        "weights": [list(weight.shape) for weight in model.weights],
        "optimizer": [type(optimizer).__name__ for optimizer in direct_optimizers(model)],
        "layers": layers,
    }


def difference(path: Path, saved: dict[str, Any], model: Any) -> str | None:
    """The part that differs, and how if that is known."""
    old, new = saved["model"], outline(model)
    graph = describe_graph(model)
    if "run" in saved:
        # A callback may have changed a layer's setting since the run began.
        found = [_graph_difference(each, graph) for each in saved["run"]["graphs"]]
        in_layers = found[-1] if all(found) else None
    elif not _same_plain_settings(old["layers"], new["layers"]):
        in_layers = "layers"
    else:
        stored = _stored_graph(path, model)
        in_layers = _graph_difference(stored, graph) if stored else None
    if old["weights"] != new["weights"]:
        return "weights" + (in_layers or "").removeprefix("layers")
    if old["optimizer"] != new["optimizer"]:
        return f"optimizer: {_listed(old['optimizer'])} then, {_listed(new['optimizer'])} now"
    return in_layers


def _listed(names: list[str]) -> str:
    return " and ".join(names) or "none"


def tunings(saved: list[Graph], graph: Graph) -> list[str]:
    """What differs in a graph that counts as the same, such as the strength of a regularizer."""
    found = [
        [each.sentence(kind) for kind, each in _differences(old, graph) if _is_tuning(each)]
        for old in saved
    ]
    return list(dict.fromkeys(found[-1])) if all(found) else []


def _differences(old: Graph, new: Graph) -> list[tuple[str, Difference]]:
    # The count of parts needs no check: another count shows in what some part holds.
    pairs = zip(old, new, strict=False)
    return [(one["class_name"], found) for one, other in pairs for found in differences(one, other)]


def _is_tuning(found: Difference) -> bool:
    is_array = all(map(_is_array, (found.old, found.new)))
    return is_array or any(map(_TUNABLE.fullmatch, found.keys))


def _is_array(value: Any) -> bool:
    """Of real numbers, such as a scale for each feature. A long one is described by a text."""
    if isinstance(value, str):
        return " values, checksum " in value
    return isinstance(value, list) and {type(item) for item in tf.nest.flatten(value)} == {float}


def _graph_difference(old: Graph, new: Graph) -> str | None:
    for kind, found in _differences(old, new):
        if found.keys and found.keys[0] in _WIRING:
            return f"layers: those of a {kind} are others, or wired otherwise"
        if not _is_tuning(found):
            return "layers: " + found.sentence(kind if found.keys else "a layer")
    return None


def _same_plain_settings(old: list[Any], new: list[Any]) -> bool:
    return [kind for kind, _ in old] == [kind for kind, _ in new] and not differences(old, new)


def _stored_graph(path: Path, model: Any) -> Graph | None:
    """Where state.json has no graph, the saved model has, if Keras alone can rebuild it."""
    if any(is_users(type(layer)) for layer in all_layers(model)):
        return None
    before = random.getstate()  # New layers draw their seeds from it.
    try:
        return describe_graph(keras.models.load_model(path / files.MODEL_FILE, compile=False))
    except Exception:  # As with a Lambda layer, whose code Keras rightly does not run.
        return None
    finally:
        random.setstate(before)
