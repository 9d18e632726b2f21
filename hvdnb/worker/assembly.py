"""Puts a rank together: TensorFlow, Horovod, the supervisor and the names that its code sees."""

import gc
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import hvdnb
from hvdnb.backends.horovod_tf import tensorflow_setup
from hvdnb.config.spec import ClusterSpec
from hvdnb.placement.layout import Placement
from hvdnb.protocol.events import Event
from hvdnb.worker import context

if TYPE_CHECKING:
    from hvdnb.backends.horovod_tf.runtime import Runtime


class Rank(NamedTuple):
    worker: context.Worker
    runtime: "Runtime"
    names: dict[str, Any]
    # For the user.
    notes: list[str]


def assemble(
    spec: ClusterSpec,
    placement: Placement,
    world: Any,
    address: str,
    our_cycle_time: bool,
    publish: Callable[[Event], None],
    folder: Path,
) -> Rank:
    gc.disable()  # Collecting while TensorFlow loads takes a fifth of the time, and frees little.
    notes = tensorflow_setup.configure(spec, placement, world, address)

    from hvdnb.backends.horovod_tf import horovod_names
    from hvdnb.backends.horovod_tf.lifecycle import Lifecycle
    from hvdnb.backends.horovod_tf.runtime import Runtime, tune_fusion
    from hvdnb.worker.supervisor import Supervisor

    gc.freeze()
    gc.enable()
    runtime = Runtime(world.Dup(), our_cycle_time)
    spans_hosts = len(set(world.allgather(socket.gethostname()))) > 1
    notes += tune_fusion(runtime, bool(placement.gpu), spans_hosts, our_cycle_time)
    supervisor = Supervisor(world, runtime, publish, spec.strategy == "tf")
    worker = context.Worker(world.rank, world.size, spec, supervisor, publish, folder)
    worker.sends_while_computing = spans_hosts or all(world.allgather(bool(placement.gpu)))
    context.set_worker(worker)
    runtime.start()
    Lifecycle(runtime, supervisor).install()
    runtime.stop()
    names = {"hvd": horovod_names.install(), "hvdnb": hvdnb}
    names |= tensorflow_setup.strategy_names(spec, world, address)
    tensorflow_setup.seed(spec)  # Last, since loading a library may draw numbers.
    return Rank(worker, runtime, names, notes)
