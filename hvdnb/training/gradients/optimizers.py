"""Distributed optimizers and tapes that are right under Keras 3.

Horovod's own optimizer hooks methods that Keras 3 never calls, and so averages nothing. Every
update passes through the public `Optimizer.apply`; gradients are combined there, before clipping
and before the loss scale is judged. A distributed optimizer keeps its class and only carries a
reducer, so that a saved or pulled model is plain Keras.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from hvdnb.errors import UsageError
from hvdnb.internals.keras import KERAS
from hvdnb.training.gradients import fused_updates, replicated, tapes
from hvdnb.training.gradients.reduction import Reducer, after
from hvdnb.training.model_state import attributes
from hvdnb.training.step.tracing import current_step, current_trial, replace_method
from hvdnb.worker import interrupts
from hvdnb.worker.context import note

IS_KERAS_2 = keras.__name__ == "tf_keras"
_BASES = (keras.optimizers.Optimizer, *([keras.optimizers.legacy.Optimizer] if IS_KERAS_2 else []))
_applying = threading.local()
IS_SPLIT = (
    "This optimizer's state is split among the ranks, by a fit with shard_optimizer=True. It is "
    "whole again when that fit ends or, if it broke off, when the cell ends."
)


def first_reducer(model: Any) -> Any:
    return next(filter(None, map(reducer_of, optimizers_of(model))), None)


def reducer_of(optimizer: Any) -> Reducer | None:
    """Also looks inside the LossScaleOptimizer that `compile` adds for mixed precision."""
    while optimizer is not None:
        if reducer := vars(optimizer).get("_hvdnb_reducer"):
            return reducer
        optimizer = getattr(optimizer, "inner_optimizer", None)
    return None


def sharding_of(optimizer: Any) -> Any:
    """Its ShardedOptimizer, if it has one now."""
    return vars(getattr(optimizer, "inner_optimizer", optimizer)).get("_hvdnb_sharded")


def direct_optimizers(model: Any) -> list[Any]:
    """The compiled optimizer, and those that are attributes of the model itself."""
    found = [getattr(model, "optimizer", None), *vars(model).values()]
    return list({id(value): value for value in found if isinstance(value, _BASES)}.values())


def optimizers_by_path(model: Any) -> dict[str, Any]:
    """The direct ones, and those that a custom `train_step` may reach in any other way."""
    found = {"optimizer": getattr(model, "optimizer", None), **vars(model)}
    # Keras's own step never uses the optimizer that a part was once compiled with.
    if getattr(model.train_step, "__func__", None) is not keras.Model.train_step:
        found |= {held.path: held.value for held in attributes.walk(model)}
    by_path: dict[str, Any] = {}
    for path, value in found.items():
        if isinstance(value, _BASES) and value not in by_path.values():
            by_path[path] = value
    wrapped = [getattr(optimizer, "inner_optimizer", None) for optimizer in by_path.values()]
    return {path: optimizer for path, optimizer in by_path.items() if optimizer not in wrapped}


def optimizers_of(model: Any) -> list[Any]:
    return list(optimizers_by_path(model).values())


def optimizer_variables(optimizer: Any) -> list[Any]:
    return list(optimizer.variables() if IS_KERAS_2 else optimizer.variables)


def is_built(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "built", False) or getattr(optimizer, "_built", False))


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    if not is_built(optimizer):
        with interrupts.postponed(), tf.init_scope():  # Half built, it would stay so.
            (getattr(optimizer, "build", None) or optimizer._create_all_weights)(list(variables))


def apply_unreduced(optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
    previous, _applying.now = getattr(_applying, "now", False), True
    try:
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
    finally:
        _applying.now = previous


def _update(optimizer: Any, gradients: list, variables: list, apply: Callable[[list], Any]) -> Any:
    step = current_step()
    reducer = reducer_of(optimizer) or (step.reducer if step else None)
    if getattr(_applying, "now", False) or not gradients:
        return apply(gradients)
    # An eager update that is interrupted would leave some weights a step behind.
    with interrupts.postponed() if tf.executing_eagerly() else nullcontext():
        if reducer is None:
            return _update_alone(optimizer, gradients, variables, apply)
        replicated.note_update(variables, is_shared=False)
        replicated.note_update(reducer.shared_by_all(variables), is_shared=True)
        _update_together(optimizer, reducer, gradients, variables, apply)
    return None


def _update_alone(optimizer: Any, gradients: list, variables: list, apply: Callable) -> Any:
    """A tape may have combined the gradients already."""
    if hasattr(optimizer, "inner_optimizer"):  # This update comes here again, from the inner one.
        return apply(gradients)
    is_shared = replicated.take_combined(variables)
    replicated.note_update(variables, is_shared)
    return after(gradients, apply) if is_shared else apply(gradients)


def _update_together(
    optimizer: Any, reducer: Reducer, gradients: list, variables: list, apply: Callable
) -> None:
    step = current_step()
    trial = current_trial()
    if trial:
        trial.on_optimizer(optimizer)

    def observed(reduced: list) -> Any:
        if trial:
            trial.on_gradients(reduced, variables)
        return apply(reduced)

    build(optimizer, variables)
    if step and step.deferred is not None:
        step.deferred.append((gradients, variables))
        return
    _applying.now = True
    try:
        if sharded := vars(optimizer).get("_hvdnb_sharded"):
            sharded.update(reducer, gradients, variables, observed)
        else:
            reducer.update(gradients, variables, observed)
    finally:
        _applying.now = False


def _hook_apply(original: Callable[..., Any]) -> Callable[..., Any]:
    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        variables = (
            self._trainable_variables if trainable_variables is None else trainable_variables
        )
        if len(variables := list(variables)) != len(grads := list(grads)):
            return original(self, grads, trainable_variables)  # Keras explains the mistake.
        return _update(self, grads, variables, lambda reduced: original(self, reduced, variables))

    return apply


def _hook_scale_loss(original: Callable[..., Any]) -> Callable[..., Any]:
    def scale_loss(self: Any, loss: Any) -> Any:
        step = current_step()
        if step and step.may_weigh_loss and (reducer := reducer_of(self) or step.reducer):
            loss, step.is_weighted = reducer.weighted(loss), True
        return original(self, loss)

    return scale_loss


def _hook_apply_gradients(original: Callable[..., Any]) -> Callable[..., Any]:
    def apply_gradients(self: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        variables = [variable for _, variable in pairs]

        def apply(reduced: list) -> Any:
            return original(self, list(zip(reduced, variables, strict=True)), *args, **kwargs)

        return _update(self, [gradient for gradient, _ in pairs], variables, apply)

    return apply_gradients


def _hook_update_steps(original: Callable[..., Any]) -> Callable[..., Any]:
    def update_steps(self: Any, grads: Any, variables: Any, learning_rate: Any) -> None:
        is_distributed = getattr(_applying, "now", False)
        if not (is_distributed and fused_updates.apply(self, grads, variables, learning_rate)):
            original(self, grads, variables, learning_rate)

    return update_steps


def install() -> None:
    name, hook = (
        ("apply_gradients", _hook_apply_gradients) if IS_KERAS_2 else ("apply", _hook_apply)
    )
    overriding = [cls for base in _BASES for cls in base.__subclasses__() if name in vars(cls)]
    for cls in dict.fromkeys([*_BASES, *overriding]):
        replace_method(KERAS, cls, name, hook)
    if not IS_KERAS_2:
        replace_method(KERAS, keras.optimizers.Optimizer, "scale_loss", _hook_scale_loss)
        replace_method(
            KERAS, keras.optimizers.Optimizer, "_backend_update_step", _hook_update_steps
        )


def distribute(optimizer: Any, reducer: Reducer) -> Any:
    vars(optimizer)["_hvdnb_reducer"] = reducer
    vars(optimizer)["register_local_var"] = lambda variable: reducer.keep_local([variable])
    return optimizer


def unbuilt_copy(optimizer: Any) -> Any:
    config = optimizer.get_config()
    rate = vars(optimizer).get("_learning_rate")
    if callable(rate):  # A schedule from a cell cannot be found again by its name.
        config["learning_rate"] = rate
    copy = type(optimizer).from_config(config)
    vars(copy).update({k: v for k, v in vars(optimizer).items() if k.startswith("_exclude_from")})
    return copy


def _copy(optimizer: Any) -> Any:
    if isinstance(optimizer, str):
        return keras.optimizers.get(optimizer)
    if not isinstance(optimizer, _BASES):
        raise UsageError(f"{optimizer!r} is not a Keras optimizer. Use keras.optimizers.Adam(...).")
    copy = unbuilt_copy(optimizer)
    if is_built(optimizer) and not IS_KERAS_2:
        build(copy, optimizer._trainable_variables)
        for variable, source in zip(copy.variables, optimizer.variables, strict=True):
            variable.assign(source)
    return copy


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = hvd.Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = hvd.Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: Any = hvd.global_process_set,
    scale_local_gradients: bool = True,
    use_locking: bool = False,
) -> Any:
    """A copy of `optimizer` that combines the ranks' gradients. The arguments are Horovod's."""
    if op not in (hvd.Average, hvd.Sum):
        raise UsageError("A Keras optimizer takes op=hvd.Average or op=hvd.Sum.")
    reducer = Reducer(
        device_dense=device_dense,
        device_sparse=device_sparse,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        groups=num_groups if groups is None else groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    copy = _copy(optimizer)
    if backward_passes_per_step > 1 and callable(vars(copy).get("_learning_rate")):
        note(
            "the schedule counts updates, and Horovod's own optimizer counts backward passes. If "
            f"its steps are from a Horovod script, divide them by {backward_passes_per_step}."
        )
    return distribute(copy, reducer)


def _weights_of(layers: Any) -> Iterable[Any]:
    layers = layers if isinstance(layers, list | tuple) else [layers] if layers else []
    if not all(getattr(layer, "built", False) for layer in layers):
        raise UsageError("local_layers must be built Keras layers. Give the model an Input.")
    return [variable for layer in layers for variable in layer.trainable_weights]


def PartialDistributedOptimizer(
    optimizer: Any, *args: Any, local_layers: Any = None, **kwargs: Any
) -> Any:
    """A DistributedOptimizer that leaves the weights of `local_layers` to each rank."""
    distributed = DistributedOptimizer(optimizer, *args, **kwargs)
    for variable in _weights_of(local_layers):
        distributed.register_local_var(variable)
    return distributed


class DistributedGradientTape:
    """Wraps a tf.GradientTape, whose gradients it combines. The arguments are Horovod's."""

    def __init__(
        self,
        gradtape: Any,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = hvd.Compression.none,
        sparse_as_dense: bool = False,
        op: int = hvd.Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: Any = hvd.global_process_set,
        scale_local_gradients: bool = True,
        local_layers: Any = None,
    ) -> None:
        self._tape = gradtape
        self._reducer = Reducer(
            device_dense,
            device_sparse,
            compression,
            sparse_as_dense,
            gradient_predivide_factor,
            op,
            groups=num_groups if groups is None else groups,
            process_set=process_set,
            scale_local_gradients=scale_local_gradients,
        )
        self._reducer.keep_local(_weights_of(local_layers))

    def __enter__(self) -> "DistributedGradientTape":
        self._tape.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._tape.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)

    def register_local_source(self, source: Any) -> None:
        self._reducer.keep_local([source])

    @tf.autograph.experimental.do_not_convert
    def gradient(
        self, target: Any, sources: Any, *args: Any, use_generic_names: bool = False, **kwargs: Any
    ) -> Any:
        with tapes.own_gradients():
            gradients = self._tape.gradient(target, sources, *args, **kwargs)
        reduced = self._reducer.reduce(tf.nest.flatten(gradients), tf.nest.flatten(sources))
        replicated.note_combined(self._reducer.shared_by_all(tf.nest.flatten(sources)))
        return tf.nest.pack_sequence_as(gradients, reduced)


def load_model(
    filepath: Any,
    custom_optimizers: Sequence[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = hvd.Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Loads a Keras model and distributes its optimizer, which keeps its saved state."""
    objects = {cls.__name__: cls for cls in custom_optimizers or ()} | (custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=objects)
    if getattr(model, "optimizer", None) is not None:
        distribute(model.optimizer, Reducer(compression=compression))
    return model
