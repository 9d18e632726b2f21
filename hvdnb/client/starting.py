"""From options to a connection: the checks, Horovod's setup, and the coordinator's start."""

import os
import socket
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path

from hvdnb import toolchain
from hvdnb.agent.apptainer import borrows_environment, check_paths
from hvdnb.client import file_sync, owner, registry
from hvdnb.client.connection import Connection
from hvdnb.client.interrupts import on_interrupt
from hvdnb.client.recording.launching import starting_recorder
from hvdnb.client.registry import Record
from hvdnb.client.view import TextView
from hvdnb.config.spec import ClusterSpec
from hvdnb.coordinator import preview
from hvdnb.coordinator.state import ClusterRequest, Successor
from hvdnb.errors import ClusterError, EndReason, Interrupted, SetupError, UsageError
from hvdnb.launchers.choice import choose_launcher
from hvdnb.placement.table import describe_placements
from hvdnb.protocol import codec
from hvdnb.protocol.rescue import rescue_limit
from hvdnb.system.logs import LEVEL_VARIABLE, check_level
from hvdnb.system.ports import SHARED_PORTS
from hvdnb.system.processes import ProcessId, python_command

_START_SECONDS = 600
_RESUME_SECONDS = 30


def prepare(spec: ClusterSpec, view: TextView, replaces_workers: bool) -> None:
    spec.check_environment()
    file_sync.check_paths(spec.sync)
    rescue_limit(spec.environment)
    check_level((os.environ | spec.environment).get(LEVEL_VARIABLE, ""))
    launcher = choose_launcher(spec, Path())
    launcher.assumed_hosts()
    if not launcher.is_remote:
        preview.preview_placements(spec)
    if spec.dry_run:
        return
    if replaces_workers:
        try:
            launcher.rehearse()
        except ClusterError as error:
            raise ClusterError(f"{error}\nThe running workers were kept.") from None
    if launcher.brings_horovod:
        return
    if spec.container and not launcher.is_remote:
        check_paths(spec)
    is_here = not (spec.container or spec.python or launcher.is_remote)
    if spec.framework == "torch" and is_here and not find_spec("torch"):
        raise UsageError("--framework torch needs PyTorch. Install the extra hvdnb[torch].")
    if not spec.uses_horovod:
        return
    try:
        if borrows_environment(spec) or not (spec.container or spec.python):
            _set_up_this_environment(spec, view)
        elif not spec.container:
            _set_up_other_environment(spec, view, may_be_absent=launcher.is_remote)
    finally:
        view.end_setup()


def _set_up_this_environment(spec: ClusterSpec, view: TextView) -> None:
    if spec.framework == "torch":
        from hvdnb.toolchain.torch_binding import ensure_torch_binding

        ensure_torch_binding(toolchain.find_mpi(spec.mpiexec), view.show_setup)
        return
    if spec.legacy_keras and not find_spec("tf_keras"):
        raise UsageError("--legacy-keras needs Keras 2. Install the extra hvdnb[legacy-keras].")
    toolchain.ensure_horovod(mpiexec=spec.mpiexec, report=view.show_setup)


def _set_up_other_environment(spec: ClusterSpec, view: TextView, may_be_absent: bool) -> None:
    command = python_command("hvdnb", "setup", python=spec.python)
    command += ["--mpiexec", spec.mpiexec] if spec.mpiexec else []
    command += ["--framework", "torch"] if spec.framework == "torch" else []
    try:
        setup = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    except OSError as error:
        if may_be_absent:
            return
        raise UsageError(f"--python: {spec.python} cannot be run ({error.strerror}).") from None
    with setup:
        try:
            for line in setup.stdout or ():
                view.show_setup(line.strip(), None)
            complaint = setup.communicate()[1].strip()
        finally:
            setup.terminate()
    if setup.returncode:
        raise SetupError(f"{complaint}\n--python needs an environment with hvdnb installed.")


def describe_start(spec: ClusterSpec) -> str:
    if spec.uses_kubernetes:
        return choose_launcher(spec, registry.new_folder()).describe()
    placements, commands = preview.dry_run(spec, registry.new_folder())
    return f"{describe_placements(placements, spec)}\n\n{commands}"


def launch(spec: ClusterSpec, view: TextView) -> Connection:
    record, folder = None, registry.new_folder()
    try:
        # Until it is on record, nobody could find the coordinator to stop it.
        with registry.claim(folder, spec.name) as name, on_interrupt(None):
            request = ClusterRequest(spec, None if spec.keep else ProcessId.of(os.getpid()))
            coordinator = _resume_coordinator(request, folder) or _start_coordinator(
                request, folder
            )
            record = Record(folder, name, socket.gethostname(), time.time(), coordinator, spec)
            record.save()
        record.log.info("started the coordinator of %s", name)
        owner.note_start(record, connected=False)
        with starting_recorder(record, _START_SECONDS):
            connection = connect(record, view, _START_SECONDS)
        owner.note_start(record, connected=True)
        return connection
    except BaseException as error:
        if record:
            with on_interrupt(None):
                record.stop()
        if spec.ports and isinstance(error, ClusterError) and error.reason == EndReason.WORKER_DIED:
            raise ClusterError(f"{error}\n{SHARED_PORTS}", reason=error.reason) from None
        if isinstance(error, KeyboardInterrupt):
            if record and record.left_behind():
                raise Interrupted("The start was given up, but its job may be left.") from None
            raise Interrupted("The start was given up, and no worker or job is left.") from None
        raise


def connect(record: Record, view: TextView, *patience: float) -> Connection:
    try:
        return Connection(
            record, lambda stage: view.show_setup(stage, None) if stage else None, *patience
        )
    finally:
        view.end_setup()


def _resume_coordinator(request: ClusterRequest, folder: Path) -> ProcessId | None:
    """One that keeps hosts after workers with the same options, and takes the request."""
    for record in registry.holding():
        if not (record.is_here and record.has_options(request.spec) and _is_ours(record, request)):
            continue
        Successor(request, str(folder), dict(os.environ), os.getcwd()).offer(record.folder)
        give_up_at = time.monotonic() + _RESUME_SECONDS
        while record.held_until() and time.monotonic() < give_up_at:
            time.sleep(0.02)
        Successor.withdraw(record.folder)
        if Successor.was_taken(record.folder):
            return record.coordinator
    return None


def _is_ours(record: Record, request: ClusterRequest) -> bool:
    """Another notebook may have the same start line."""
    if request.spec.keep:
        return request.spec.name in (record.spec.name, record.name)
    starter = owner.Owner.read(record)
    return starter is not None and starter.process == request.owner


def _start_coordinator(request: ClusterRequest, folder: Path) -> ProcessId:
    started = subprocess.run(
        python_command("hvdnb.coordinator", folder),
        input=codec.encode(request),
        # MPI_Init in this process sets variables behind Python's back, which are not inherited.
        env=os.environ,
        capture_output=True,
        text=True,
        start_new_session=True,  # An interrupt of the notebook must not reach the launcher.
    )
    if started.returncode:
        raise ClusterError(f"The workers could not be launched:\n{started.stderr}")
    return codec.decode(started.stdout, ProcessId)
