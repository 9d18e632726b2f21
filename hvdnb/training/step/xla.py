"""On a GPU Keras compiles every step with XLA, which cannot run all that a step may hold."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels

from hvdnb.worker.context import note

# These are gone by the time that XLA sees the graph.
_NEED_NO_KERNEL = ("Placeholder", "DisableCopyOnRead")


def note_xla_off(reason: str) -> None:
    note(f"training runs without XLA, which {reason}.")


def uses_xla(model: Any) -> bool:
    return bool(model.jit_compile) and not model.run_eagerly


def obstacle(compiled: Any, *arguments: Any) -> str | None:
    """Why XLA cannot run this function as TensorFlow would, for `note_xla_off`."""
    graph = compiled.get_concrete_function(*arguments).graph.as_graph_def()
    # The library has the bodies of nested functions, branches and loops.
    functions = {function.signature.name: function.node_def for function in graph.library.function}
    nodes = [node for body in (graph.node, *functions.values()) for node in body]
    for name in sorted({node.op for node in nodes}.difference(functions, _NEED_NO_KERNEL)):
        if not _has_kernel(name):
            return f"has no kernel for the step's {name}"
    if any(
        "seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i) for node in nodes
    ):
        return "would ignore the seed of the step's tf.random draws"
    return None


@functools.cache
def _has_kernel(operation: str) -> bool:
    _register_kernels()
    found = kernels.get_registered_kernels_for_op(operation).kernel
    return any(kernel.device_type.startswith("XLA") for kernel in found)


@functools.cache
def _register_kernels() -> None:
    """XLA does that when it first compiles."""
    with tf.init_scope(), tf.device("CPU"):
        tf.function(tf.square, jit_compile=True, autograph=False)(tf.constant(1.0))


def compiled_if_possible(step: Callable[..., Any]) -> Callable[..., Any]:
    """To be called inside a plain tf.function."""
    compiled = tf.function(functools.partial(step), jit_compile=True)

    @tf.autograph.experimental.do_not_convert
    def call(*arguments: Any) -> Any:
        return (step if obstacle(compiled, *arguments) else compiled)(*arguments)

    return call
