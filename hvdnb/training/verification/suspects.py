"""The parts of a model that hvdnb's own tests say nothing about: the user's code, and state."""

import inspect
import re
from typing import Any

import keras
import tensorflow as tf

from hvdnb.internals.keras import all_layers
from hvdnb.training.keras.metrics import custom_metrics
from hvdnb.training.model_state.layer_constants import is_keras_own
from hvdnb.training.verification.report import Part

_METHODS = {
    Part.TRAINING: ("train_step", "compute_loss", "compute_metrics"),
    Part.EVALUATION: ("test_step", "compute_loss", "compute_metrics"),
    Part.PREDICTION: ("predict_step",),
}
# Of keras.ops in a functional model. Those with an axis are judged by that.
_ELEMENTWISE = re.compile(
    "Add|Subtract|Multiply|(True)?Divide|Cast|(Not)?Equal|Logical.*|Negative|Exp|Log|Relu"
    "|ConvertToTensor"
)
# Keras's own losses and metrics that are no mean over rows.
_OF_A_WHOLE_BATCH = ("dice", "tversky", "circle", "correlation")


def carries_state(model: Any) -> list[str]:
    stateful = (layer for layer in all_layers(model) if vars(layer).get("stateful") is True)
    return [f"the stateful layer {layer.name!r}" for layer in stateful]


def in_forward_pass(model: Any) -> list[str]:
    found = carries_state(model)
    for layer in all_layers(model):
        if not is_keras_own(type(layer).call):
            found.append(f"{type(layer).__name__}.call")
        elif isinstance(layer, keras.layers.Lambda) or _is_wrapped_operation(layer):
            found.append(f"the layer {layer.name!r}")
        elif _works_along_rows(layer):
            found.append(f"axis 0 in the layer {layer.name!r}")
        elif _sparse_inputs(layer) > 1:
            found.append(f"the layer {layer.name!r}, which several sparse inputs share")
        for name in ("activation", "recurrent_activation", "activity_regularizer"):
            value = getattr(layer, name, None)
            relates_rows = isinstance(value, keras.regularizers.OrthogonalRegularizer)
            if relates_rows or (callable(value) and not _is_library_code(value)):
                found.append(f"the {name.replace('_', ' ')} of {layer.name!r}")
        for operation in getattr(layer, "operations", ()):
            if not isinstance(operation, keras.layers.Layer) and _may_mix_rows(operation):
                found.append(f"keras.ops' {type(operation).__name__}")
    return list(dict.fromkeys(found))


def in_losses(model: Any) -> list[str]:
    losses = tf.nest.flatten(getattr(model, "loss", None))
    return [f"the loss {_name(loss)}" for loss in losses if _is_untried(loss)]


def in_metrics(model: Any) -> list[str]:
    compiled = getattr(model, "_compile_metrics", None) or getattr(model, "compiled_metrics", None)
    given = [getattr(compiled, name, None) for name in ("_user_metrics", "_user_weighted_metrics")]
    untried = [metric for metric in tf.nest.flatten(given) if _is_untried(metric)]
    return list(dict.fromkeys(f"the metric {_name(m)}" for m in untried + custom_metrics(model)))


def in_steps(model: Any, part: Part) -> list[str]:
    own = (name for name in _METHODS[part] if not is_keras_own(getattr(model, name)))
    return [f"{type(model).__name__}.{name}" for name in own]


def everywhere(model: Any, part: Part) -> list[str]:
    found = in_forward_pass(model) + in_steps(model, part)
    return found if part == Part.PREDICTION else found + in_losses(model) + in_metrics(model)


def _name(thing: Any) -> str:
    if isinstance(thing, str):
        return thing
    return getattr(thing, "__name__", None) or type(thing).__name__


def _is_library_code(function: Any) -> bool:
    return is_keras_own(function) or getattr(function, "__module__", "").startswith("tensorflow.")


def _is_untried(loss_or_metric: Any) -> bool:
    if loss_or_metric is None:
        return False
    if any(word in _name(loss_or_metric).lower() for word in _OF_A_WHOLE_BATCH):
        return True
    if isinstance(loss_or_metric, str):
        return loss_or_metric in keras.saving.get_custom_objects()
    settings = {} if inspect.isfunction(loss_or_metric) else getattr(loss_or_metric, "__dict__", {})
    wrapped = settings.get("fn") or settings.get("_fn")
    return not is_keras_own(loss_or_metric) or bool(wrapped and not is_keras_own(wrapped))


def _is_wrapped_operation(layer: Any) -> bool:
    """What Keras 2 makes of a TensorFlow function, and Keras 3 of another library's module."""
    return type(layer).__name__ in ("TFOpLambda", "AddLoss", "AddMetric", "TFSMLayer")


def _sparse_inputs(layer: Any) -> int:
    if not hasattr(layer, "_kernel"):
        return 0
    inputs = (tensor for node in layer._inbound_nodes for tensor in node.input_tensors)
    return sum(getattr(tensor, "sparse", False) for tensor in inputs)


def _works_along_rows(thing: Any) -> bool:
    return 0 in tf.nest.flatten(vars(thing).get("axis", ()))


def _may_mix_rows(operation: Any) -> bool:
    if vars(operation).get("axis") is not None:
        return _works_along_rows(operation)
    return not _ELEMENTWISE.fullmatch(type(operation).__name__)
