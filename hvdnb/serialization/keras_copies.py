"""Sends Keras 3 objects attribute by attribute, to a side with the same version of Keras.

No constructor or `get_config` takes part, so the copy is what the original is now. What Keras has
filed under an object's id is filed again on arrival.
"""

from collections import OrderedDict
from importlib import import_module
from typing import Any

from hvdnb.serialization.keras_objects import is_a, is_keras_object, keras_bases, own_attributes

_TRACES = ("train_function", "test_function", "predict_function")
_LINKS = ("_inbound_nodes", "_outbound_nodes")
_CONTAINERS = {
    "TrackedList": list,
    "TrackedDict": dict,
    "TrackedSet": set,
    "TrackedOrderedDict": OrderedDict,
}


class Copies:
    """Reduces the Keras objects of one transfer."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}
        # The calls of layers that made the tensors which travel, and their place in those layers.
        self._nodes: dict[int, tuple[Any, int]] = {}
        self._waiting: list[Any] = []

    def begin(self, name: str, value: Any) -> Any:
        return value

    def reduce(self, value: Any) -> Any:
        """None for a value that needs no help."""
        cls = type(value)
        if not keras_bases(value):
            return None
        if cls.__name__ in _CONTAINERS:
            plain = _CONTAINERS[cls.__name__]
            state = (plain, plain(value), vars(value))
            return _empty, (cls, plain), state, None, None, _fill_container
        if is_a(value, "Node"):
            # Filled later, or a deep network would be as deep a recursion.
            self._keep(value)
            return _empty, (cls, object)
        if not (is_keras_object(value) or is_a(value, "Tracker", "DynamicBackend")):
            return None
        self._objects[id(value)] = value
        history = vars(value).get("_keras_history")
        if history and history.operation is not None:
            self._keep(history.operation._inbound_nodes[history.node_index])
        return _empty, (cls, object), _state(value), None, None, _fill

    def _keep(self, node: Any) -> None:
        if id(node) not in self._nodes:
            self._nodes[id(node)] = node, node.operation._inbound_nodes.index(node)
            self._waiting.append(node)

    def waiting(self) -> tuple | None:
        """A call that goes on with what has been put off, if anything has."""
        nodes, self._waiting = self._waiting, []
        return (_fill_all, [(node, vars(node)) for node in nodes]) if nodes else None

    def conclusion(self) -> tuple:
        nodes = [node for node, _ in sorted(self._nodes.values(), key=lambda pair: pair[1])]
        objects = list(self._objects.values())
        optimizers = [value for value in objects if is_a(value, "BaseOptimizer")]
        keys = []
        for optimizer in optimizers[:1]:
            variables = [value for value in objects if is_a(value, "Variable")]
            variables += [v for each in optimizers for v in each._trainable_variables]
            keys = [(optimizer._var_key(variable), variable) for variable in variables]
        return _conclude, objects, nodes, keys


def _state(value: Any) -> tuple[Any, bool]:
    """Its attributes, or what its own `__getstate__` makes of them, and whether it is that."""
    if type(value).__getstate__ is object.__getstate__:
        state, is_own = own_attributes(value), False
    else:
        state, is_own = value.__getstate__(), True
    if isinstance(state, dict):
        left_behind = vars(value).keys() - own_attributes(value).keys()
        left_behind.add("_eval_epoch_iterator")  # Of a fit that was stopped.
        state = {name: each for name, each in state.items() if name not in left_behind}
        state |= {name: None for name in _TRACES if name in state}
        # These lead to every other model that uses the layer.
        state |= {name: [] for name in _LINKS if name in state}
        if is_a(value, "Layer"):  # Tensors of the last call, which may be of a finished trace.
            state |= {"_losses": [], "_loss_ids": set()}
            if "_losses_override" in state:
                state["_losses_override"] = []
    return state, is_own


def _empty(cls: type, base: Any) -> Any:
    return base.__new__(cls)


def _fill(value: Any, packed: tuple[Any, bool]) -> None:
    state, is_own = packed
    if is_own and hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
    else:
        vars(value).update(state)


def _fill_all(pairs: list[tuple[Any, dict[str, Any]]]) -> None:
    for value, attributes in pairs:
        vars(value).update(attributes)


def _fill_container(container: Any, state: tuple[Any, Any, dict[str, Any]]) -> None:
    """Past the container's own methods, which would track its members a second time."""
    plain, members, attributes = state
    if plain is OrderedDict:
        for key, member in members.items():
            plain.__setitem__(container, key, member)
    else:
        plain.__init__(container, members)
    vars(container).update(attributes)


def _conclude(objects: list[Any], nodes: list[Any], keys: list[tuple[Any, Any]]) -> None:
    for node in nodes:
        _link(node)
    for value in objects:
        if is_a(value, "Tracker"):
            stores = {name: store for name, (_, store) in value.config.items()}
            value.stored_ids = {name: set(map(id, store)) for name, store in stores.items()}
        elif is_a(value, "Function"):
            _list_nodes(value)
        elif is_a(value, "BaseOptimizer"):
            _rekey(value, {old: value._var_key(variable) for old, variable in keys})


def _link(node: Any) -> None:
    calls = node.operation._inbound_nodes
    for tensor in node.outputs:
        history = getattr(tensor, "_keras_history", None)
        if history and history.operation is node.operation:
            tensor._keras_history = type(history)(node.operation, len(calls), history.tensor_index)
    calls.append(node)
    for tensor in node.input_tensors:
        history = getattr(tensor, "_keras_history", None)
        if history and history.operation is not None:
            history.operation._outbound_nodes.append(node)


def _list_nodes(network: Any) -> None:
    key = import_module("keras.src.ops.function").make_node_key
    nodes = [node for level in network._nodes_by_depth.values() for node in level]
    keys = {key(node.operation, node.operation._inbound_nodes.index(node)) for node in nodes}
    vars(network)["_nodes"] = keys


def _rekey(optimizer: Any, new_keys: dict[Any, Any]) -> None:
    """An optimizer finds a variable's slots and settings by a key that is new on this side."""
    for table in vars(optimizer).values():
        if isinstance(table, dict) and not new_keys.keys().isdisjoint(table):
            entries = {new_keys.get(key, key): entry for key, entry in table.items()}
            table.clear()
            table.update(entries)
        elif isinstance(table, set) and not new_keys.keys().isdisjoint(table):
            members = {new_keys.get(key, key) for key in table}
            table.clear()
            table.update(members)
