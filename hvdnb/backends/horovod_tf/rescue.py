"""What a rescue has to know of the objects of TensorFlow, Keras and Horovod."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from hvdnb.internals.keras import all_layers
from hvdnb.serialization.keras_objects import is_a, is_keras_object, own_attributes
from hvdnb.training.data import hashing, pipeline_digest
from hvdnb.training.gradients import optimizers, replicated
from hvdnb.training.gradients.reduction import Reducer
from hvdnb.training.model_state import replicas
from hvdnb.training.model_state.layer_constants import constants_of
from hvdnb.worker.context import worker
from hvdnb.worker.rescue.framework_objects import FrameworkObjects, Trainable

_OPTIMIZERS = ("BaseOptimizer", "_BaseOptimizer", "OptimizerV2")
_TABLES = (tf.lookup.StaticHashTable, tf.lookup.experimental.MutableHashTable)
_RUNS_PYTHON = re.compile("PyFunc|GeneratorDataset")


class TensorFlowObjects(FrameworkObjects):
    """Keras 3's and Keras 2's."""

    def describe(self, value: Any) -> Trainable | None:
        if is_a(value, "Metric"):
            return _trainable([], [], value.variables)
        if is_a(value, "Layer"):
            weights = replicas.weights_of(value)
            trained = [weight for weight in weights if weight.trainable]
            return _trainable(list(all_layers(value)), trained, weights, _optimizers_of(value))
        if is_a(value, *_OPTIMIZERS):
            trained = list(getattr(value, "_trainable_variables", []))
            return _trainable([], trained, optimizers.optimizer_variables(value), [value])
        if is_a(value, "Variable") or isinstance(value, tf.Variable):
            return _trainable([], [value], [value])
        return None

    def stand_in(self, value: Any) -> Any:
        if isinstance(value, tf.data.Dataset):
            if earlier := getattr(value, "_hvdnb_stand_in", None):
                return earlier
            found = pipeline_digest.describe(value, spans_hosts=False)
            if not found.is_complete:
                raise TypeError("a part of the pipeline cannot be seen")
            return found.content, found.shards
        if isinstance(value, tf.types.experimental.PolymorphicFunction):
            return value.python_function
        if isinstance(value, keras.callbacks.History):
            return value.history
        if isinstance(value, hvd.ProcessSet):
            return list(value.ranks or ())
        if isinstance(value, _TABLES) and value.size() > 0:
            keys, values = (each.numpy() for each in value.export())
            order = keys.argsort()
            return keys[order], values[order], value._default_value
        if is_a(value, "KerasTensor"):
            return str(value.shape), str(value.dtype)
        if is_keras_object(value):  # Keras pickles a loss as a saved file, with the time in it.
            attributes = own_attributes(value)
            return type(value), {name: each for name, each in attributes.items() if name != "name"}
        return None

    def reduce(self, value: Any) -> Any:
        if isinstance(value, tf.data.Dataset):
            stand_in = None
            with suppress(TypeError):
                stand_in = self.stand_in(value)
            return _load_dataset, (_graph_of(value), value.element_spec, stand_in)
        if value is hvd.global_process_set:
            return _global_process_set, ()
        if isinstance(value, hvd.ProcessSet):
            return hvd.ProcessSet, (list(value.ranks or ()),)  # Its first use says to add it.
        return None

    def attachments(self, value: Any) -> Callable[[], None] | None:
        reducers = {
            index: dataclasses.replace(reducer)
            for index, optimizer in enumerate(_optimizers_of(value))
            if (reducer := optimizers.reducer_of(optimizer))
        }
        is_replica = replicated.are_all(getattr(value, "trainable_weights", ()))
        if not (reducers or is_replica):
            return None
        return functools.partial(_attach, value, reducers, is_replica)

    def settings(self) -> Callable[[], None] | None:
        registered = keras.utils.get_custom_objects()
        own = {name: each for name, each in registered.items() if each.__module__ == "__main__"}
        policy = keras.mixed_precision.global_policy().name
        return functools.partial(_set_up_keras, keras.backend.floatx(), policy, own)

    def settle(self) -> list[str]:
        if take_back := worker().take_back_step:
            take_back()
        split = worker().split_state
        return [split.start_afresh()] if split and split.is_split else []

    def make_equal(self, value: Any, source: int) -> None:
        if isinstance(value, keras.Model):
            replicas.broadcast_model(value, source)
            replicas.shift_copied_seeds(value, source)
        elif is_a(value, "Layer"):
            replicas.broadcast_variables(value.weights, source)
        elif is_a(value, *_OPTIMIZERS):
            replicas.broadcast_variables(optimizers.optimizer_variables(value), source)
        else:
            replicas.broadcast_variables([value], source)


def _optimizers_of(value: Any) -> list[Any]:
    if isinstance(value, keras.Model):
        return optimizers.optimizers_of(value)
    return [value] if is_a(value, *_OPTIMIZERS) else []


def _trainable(layers: list, trained: list, variables: list, stepping: Sequence = ()) -> Trainable:
    is_replica = replicated.are_all(trained)
    # Batch statistics differ between replicas, until a fit evens them out.
    compared = trained if is_replica and layers else variables
    state = (v for each in stepping for v in optimizers.optimizer_variables(each))
    scalars = [variable for variable in state if len(variable.shape) == 0]
    marks = [
        [replicas.digest(_own_copy(variable)) for variable in [*compared, *scalars]],
        [type(owner).__name__ for owner in [*layers, *stepping]],
        [constant.digest for constant in constants_of([*layers, *stepping]).values()],
    ]
    steps = max((int(optimizer.iterations) for optimizer in stepping), default=0)
    return Trainable(str(hashing.digest(marks)), is_replica, steps)


def _own_copy(variable: Any) -> Any:
    """Reading a variable of tf.distribute can be a collective."""
    value = variable if isinstance(variable, tf.Variable) else variable.value
    strategy = getattr(value, "distribute_strategy", None)
    return strategy.experimental_local_results(value)[0] if strategy else value


def _attach(value: Any, reducers: dict[int, Reducer], is_replica: bool) -> None:
    for index, reducer in reducers.items():
        local, reducer.local_variables = reducer.local_variables.values(), {}
        reducer.keep_local(local)
        optimizers.distribute(_optimizers_of(value)[index], reducer)
    if is_replica:
        replicated.note_update(value.trainable_weights, is_shared=True)


def _global_process_set() -> Any:
    return hvd.global_process_set


def _set_up_keras(floatx: str, policy: str, registered: dict[str, Any]) -> None:
    keras.backend.set_floatx(floatx)
    keras.mixed_precision.set_global_policy(policy)
    for name, each in registered.items():
        if ">" in name:
            keras.utils.register_keras_serializable(*name.split(">", 1))(each)
        else:
            keras.utils.get_custom_objects()[name] = each


def _graph_of(dataset: Any) -> bytes:
    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    text = dataset._as_serialized_graph(external_state_policy=policy).numpy()
    graph = tf.compat.v1.GraphDef.FromString(text)
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    if any(_RUNS_PYTHON.search(node.op) for node in nodes):
        raise TypeError("the pipeline runs Python code")
    return text


def _load_dataset(graph: bytes, element_spec: Any, stand_in: Any) -> Any:
    with tf.device("CPU:0"):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph)
    dataset = tf.data.experimental.from_variant(variant, element_spec)
    dataset._hvdnb_stand_in = stand_in  # Its stages can no longer be looked into.
    return dataset
