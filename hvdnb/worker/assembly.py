"""Puts a rank together: its back end, the supervisor and the names that its code sees."""

import gc
import os
import socket
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import hvdnb
from hvdnb.config.spec import ClusterSpec
from hvdnb.placement.layout import Placement
from hvdnb.protocol.events import Event
from hvdnb.system.logs import log
from hvdnb.system.ports import free_port
from hvdnb.worker import context, libraries
from hvdnb.worker.backend import Backend, RankSetup
from hvdnb.worker.debugger.debugger import Debugger
from hvdnb.worker.questions import Questions
from hvdnb.worker.supervisor import Supervisor

# For each value of --framework, the module whose `load` makes its back end.
_BACKENDS = {
    "tensorflow": "hvdnb.backends.horovod_tf",
    "torch": "hvdnb.backends.pytorch",
    "none": "hvdnb.backends.mpi_only",
}


class Rank(NamedTuple):
    """A worker that is ready for jobs, and the names that their code sees."""

    worker: context.Worker
    names: dict[str, Any]
    questions: Questions
    debugger: Debugger


def assemble(
    spec: ClusterSpec,
    placement: Placement,
    gpu_mask: str,
    world: Any,
    address: str,
    our_cycle_time: bool,
    publish: Callable[[Event], None],
    folder: Path,
) -> Rank:
    spans_hosts = len(set(world.allgather(socket.gethostname()))) > 1
    setup = RankSetup(spec, placement, gpu_mask, world, address, spans_hosts, our_cycle_time)
    _set_variables(setup)
    log.info("loading %s", _BACKENDS[spec.framework])
    gc.disable()  # Collecting while a framework loads takes a fifth of the time, and frees little.
    backend: Backend = import_module(_BACKENDS[spec.framework]).load(setup)
    gc.freeze()
    gc.enable()
    supervisor = Supervisor(world, backend, publish)
    worker = context.Worker(world.rank, world.size, spec, backend, supervisor, publish, folder)
    worker.has_gpus = all(world.allgather(bool(placement.gpu)))
    worker.sends_while_computing = spans_hosts or worker.has_gpus
    context.set_worker(worker)
    questions = Questions()
    debugger = Debugger(questions)
    questions.install()
    debugger.install()
    libraries.adapt_when_imported()
    return Rank(worker, {"hvdnb": hvdnb, **backend.install(supervisor)}, questions, debugger)


def _set_variables(setup: RankSetup) -> None:
    world, own = setup.world, setup.spec.environment
    port = free_port(setup.address, setup.spec.ports)
    master_address, master_port = world.bcast((setup.address, port))
    os.environ.update(
        RANK=str(world.rank),
        LOCAL_RANK=str(setup.placement.local_rank),
        WORLD_SIZE=str(world.size),
        MASTER_ADDR=own.get("MASTER_ADDR", master_address),
        MASTER_PORT=own.get("MASTER_PORT", str(master_port)),
        # Keras loads matplotlib, which reads this only once.
        MPLBACKEND=own.get("MPLBACKEND", "module://matplotlib_inline.backend_inline"),
    )
