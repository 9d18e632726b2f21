"""XLA has no kernels for Horovod, and on a GPU Keras compiles every step with it."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hvdnb.worker.context import note


def note_xla_off(reason: str) -> None:
    note(f"training runs without XLA, which has no kernels for Horovod: {reason}.")


def uses_xla(model: Any) -> bool:
    return bool(model.jit_compile) and not model.run_eagerly


def holds_collectives(compiled: Any, *arguments: Any) -> bool:
    """The library has the bodies of nested functions, branches and loops."""
    graph = compiled.get_concrete_function(*arguments).graph.as_graph_def()
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    return any(node.op.startswith("Horovod") for body in bodies for node in body)


def compiled_if_possible(step: Callable[..., Any]) -> Callable[..., Any]:
    """To be called inside a plain tf.function."""
    compiled = tf.function(functools.partial(step), jit_compile=True)

    @tf.autograph.experimental.do_not_convert
    def call(*arguments: Any) -> Any:
        return (step if holds_collectives(compiled, *arguments) else compiled)(*arguments)

    return call
