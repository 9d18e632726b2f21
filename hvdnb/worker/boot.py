"""Loads MPI and the framework in a pinned worker, and serves requests."""

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hvdnb.config.batch_mode import is_batch_job
from hvdnb.errors import EndReason
from hvdnb.protocol import leftovers
from hvdnb.protocol.endings import Ending
from hvdnb.protocol.rank_files import RankFiles
from hvdnb.protocol.requests import WorkerInfo
from hvdnb.protocol.worker_config import WorkerConfig
from hvdnb.serialization import keras_version
from hvdnb.system.logs import log, log_to_folder
from hvdnb.system.versions import with_untested_remark
from hvdnb.worker.assembly import assemble
from hvdnb.worker.output import OutputPump
from hvdnb.worker.sentinel import report_mpi_failure


def boot(folder: Path, rank: int) -> None:
    del sys.argv[1:]  # A script's argparse, pasted into a cell, then takes its defaults.
    config = WorkerConfig.read(folder)
    log_to_folder(folder, f"rank {rank}")
    launcher_output = os.dup(1)
    files = RankFiles(folder, rank)
    pump = OutputPump(files.log)
    crash_file = open(files.crash, "a")  # noqa: SIM115
    faulthandler.enable(crash_file, all_threads=False)
    # The one way to get a stack while native code holds the GIL.
    stack_file = open(files.stack, "a")  # noqa: SIM115
    faulthandler.register(signal.SIGUSR2, stack_file, all_threads=False)
    files.announce()

    def say(ending: Ending) -> None:
        os.write(launcher_output, ending.as_line())

    try:
        _serve(folder, config, rank, pump, say)
    except BaseException:
        import traceback

        crash_file.write(with_untested_remark(traceback.format_exc())[-1900:])
        crash_file.flush()
        pump.send()
        os._exit(1)


def _serve(
    folder: Path, config: WorkerConfig, rank: int, pump: OutputPump, say: Callable[[Ending], None]
) -> None:
    files = RankFiles(folder, rank)
    spec, placement, our_cycle_time = config.spec, config.placements[rank], config.our_cycle_time
    # An image's own settings may have replaced them. The mask has been narrowed since.
    os.environ.update({k: v for k, v in spec.environment.items() if k != config.gpu_mask})
    # Horovod can only be initialised again if MPI was initialised by someone else.
    with files.starting_mpi():
        from mpi4py import MPI

    world = MPI.COMM_WORLD
    if (world.size, world.rank) != (config.size, rank):
        library = MPI.Get_library_version().splitlines()[0].split(",")[0]
        text = (
            f"{config.size} workers were asked for, but rank {rank} finds itself rank "
            f"{world.rank} of {world.size}. The launcher ({config.mpiexec}) and the "
            f"library ({library}) must belong to the same MPI: choose one with --mpiexec."
        )
        if spec.container:
            text += " A container must also keep the environment: no --cleanenv."
        say(Ending(EndReason.FAILED, text))
        signal.pause()
    os.environ.update(config.job_variables)
    if config.agent:
        leftovers.note_mpis(config.agent)

    def give_up(words: str) -> None:
        """Never returns. The agent has the variables rescued, and then ends the worker."""
        report_mpi_failure(f"rank {rank} on {placement.host}", words, files)
        threading.Event().wait()

    def publish(event: Any) -> None:
        engine.publish(worker.supervisor.job.id, event)

    assembled = assemble(
        spec, placement, config.gpu_mask, world, config.address, our_cycle_time, publish, folder
    )
    worker = assembled.worker
    worker.send_output = pump.send

    from hvdnb.worker import service
    from hvdnb.worker.engine import Engine
    from hvdnb.worker.rescue import mpi_aborts
    from hvdnb.worker.rescue.census import Census
    from hvdnb.worker.shell import Shell

    engine = Engine.instance()
    info = WorkerInfo(rank, world.size, placement.local_rank, worker.backend.notes, keras_version())
    transfer_comm = world.Dup()

    def make_service(ipython: Any) -> service.Service:
        shell = Shell(ipython, pump)
        shell.define(assembled.names)
        assembled.debugger.install()  # Again, since ipykernel has brought its own.
        if config.rescues:
            worker.census = Census(shell.variables, worker.backend.objects, rank, world.size)
            worker.supervisor.on_failure = give_up
            mpi_aborts.delay()

        def terminate(*_: object) -> None:
            if not (is_batch_job() and files.is_busy()):
                service.exit_tidily(shell)
            worker.supervisor.job.interrupts += 1  # A fit saves, and its agent waits for that.

        signal.signal(signal.SIGTERM, terminate)
        answering = service.Service(assembled, shell, pump, transfer_comm, info, files)
        if spec.idle_timeout and rank == 0:
            service.end_when_idle(answering, spec.idle_timeout, say)
        return answering

    log.info("connecting to the controller")
    engine.serve(folder, rank, make_service)


if __name__ == "__main__":  # Inside a container.
    boot(Path(sys.argv[1]), int(sys.argv[2]))
