"""Compares a model's outputs on both sides when it is no plain copy, and words the refusals."""

import sys
from importlib import import_module
from typing import Any

from hvdnb.errors import UsageError
from hvdnb.internals.keras import all_layers
from hvdnb.serialization.keras_objects import is_a, is_keras_2, library_of

# Of the largest output. A GPU on one side rounds otherwise than a CPU on the other.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 5e-3, 5e-2
_ROWS, _OPEN_SIZE = 2, 32


def other_ways(name: str, value: Any) -> str:
    """The end of a remedy."""
    networks = [key for key, part in vars(value).items() if key[0] != "_" and is_a(part, "Model")]
    if not all(part.isidentifier() for part in name.split(".")):
        name = "model"
    if networks:
        return f"send its networks alone, as in `%hvd pull {name}.{networks[0]}`."
    return f"send {name}.get_weights() instead."


def refusal(name: str, value: Any, cause: str) -> str:
    return (
        f"{name} ({type(value).__name__}) cannot be sent: {cause}. "
        f"Keep that out of the model and its code, or {other_ways(name, value)}"
    )


def keras_settings(value: Any) -> dict[str, Any]:
    """Those of the process, which a model's code may read at each call."""
    backend = import_module(library_of(value)).backend
    return {name: getattr(backend, name)() for name in ("epsilon", "floatx", "image_data_format")}


def compare_settings(name: str, value: Any, senders: dict[str, Any]) -> None:
    for setting, own in keras_settings(value).items():
        if own != senders[setting]:
            print(
                f"hvdnb: Keras's {setting} is {own!r} here, and {senders[setting]!r} where {name} "
                "comes from. Code that reads it gives other results. "
                f"keras.backend.set_{setting}({senders[setting]!r}) makes them equal.",
                file=sys.stderr,
            )


def sample(model: Any) -> tuple[Any, list[Any], float] | None:
    """Inputs, outputs and a tolerance. None if the model does not run on them, or is random."""
    if not (is_a(model, "Layer") and model.built):
        return None
    try:
        inputs = _inputs(model)
        outputs, again = _outputs(model, inputs), _outputs(model, inputs)
    except Exception:
        return None
    is_coarse = any("16" in str(layer.compute_dtype) for layer in all_layers(model))
    tolerance = _TOLERANCE_IN_16_BITS if is_coarse else _TOLERANCE
    return (inputs, outputs, tolerance) if _agree(outputs, again, tolerance / 100) else None


def check(name: str, model: Any, inputs: Any, expected: list[Any], tolerance: float) -> None:
    try:
        if _agree(expected, _outputs(model, inputs), tolerance):
            return
        fault = "gives other outputs"
    except Exception as error:
        fault = f"raises {type(error).__name__} ({' '.join(str(error).split())[:200]})"
    raise UsageError(
        f"{name} {fault} after the transfer. Either get_config leaves something out, or a module "
        "that its code imports differs between the two sides. Fix that, or "
        + other_ways(name, model)
    )


def _inputs(model: Any) -> Any:
    numpy, tf = import_module("numpy"), import_module("tensorflow")
    random = numpy.random.default_rng(0)

    def make(spec: Any) -> Any:
        shape = [size or (_OPEN_SIZE if axis else _ROWS) for axis, size in enumerate(spec.shape)]
        dtype = tf.as_dtype(spec.dtype)
        if dtype == tf.string:
            return numpy.full(shape, "a", object)
        # Whole numbers stay below 2, so that any embedding takes them.
        return (random.random(shape) * 2).astype(dtype.as_numpy_dtype)

    if is_keras_2(model) and is_a(model, "Model"):
        specs = model.save_spec()[0][0]
    elif is_a(model, "Functional"):
        specs = model.input
    elif is_a(model, "Sequential"):
        specs = model.inputs[0]
    else:
        specs = tf.TensorSpec(model.get_build_config()["input_shape"])
    return tf.nest.map_structure(make, specs)


def _outputs(model: Any, inputs: Any) -> list[Any]:
    """Leaves the state of recurrent layers, statistics and Keras 3's seeds as it was."""
    numpy, tf = import_module("numpy"), import_module("tensorflow")
    state = [v for v in model.non_trainable_variables if hasattr(v, "assign")]
    before = [variable.numpy() for variable in state]
    try:
        outputs = model(tf.nest.map_structure(tf.constant, inputs), training=False)
        return [numpy.asarray(each) for each in tf.nest.flatten(outputs, expand_composites=True)]
    finally:
        for variable, value in zip(state, before, strict=True):
            variable.assign(value)


def _agree(expected: list[Any], found: list[Any], tolerance: float) -> bool:
    numpy = import_module("numpy")
    if [each.shape for each in expected] != [each.shape for each in found]:
        return False
    for one, other in zip(expected, found, strict=True):
        if one.dtype.kind in "OSUbiu":
            if not numpy.array_equal(one, other):
                return False
            continue
        one, other = one.astype(complex), other.astype(complex)
        largest = numpy.abs(one[numpy.isfinite(one)]).max(initial=0)
        if not numpy.allclose(one, other, rtol=0, atol=tolerance * largest, equal_nan=True):
            return False
    return True
