"""Ranks in an MPI world that another launcher has made, supervised as a notebook's workers are."""

import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from hvdnb.agent.inventory import local_interfaces, source_address
from hvdnb.agent.ticket import LOOPBACK
from hvdnb.batch.standalone.group import Group
from hvdnb.batch.standalone.launchers import announced_size
from hvdnb.batch.standalone.placing import place_rank, settle
from hvdnb.client.job_report import JobReport
from hvdnb.client.view import TextView
from hvdnb.config.batch_mode import BATCH_VARIABLE, SAVE_SECONDS
from hvdnb.config.spec import ClusterSpec
from hvdnb.coordinator.network import BRIDGES
from hvdnb.coordinator.plan import TUNED
from hvdnb.errors import SetupError, UsageError
from hvdnb.placement.table import describe_placements
from hvdnb.placement.topology import local_topology
from hvdnb.protocol.events import Event, Failed, Progress, Stalled
from hvdnb.toolchain import find_mpi
from hvdnb.toolchain.environment import installed_horovod
from hvdnb.toolchain.mpi.parameters import network_parameters
from hvdnb.worker import interrupts
from hvdnb.worker.assembly import assemble
from hvdnb.worker.job_runner import JobRunner
from hvdnb.worker.supervisor import JobState

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_POLL_SECONDS = 0.01
_CONTACT_SECONDS = 120
_NETWORK_CHOICE = "OMPI_MCA_btl_tcp_if_include"


class MpiGroup(Group):
    """Stands in for the notebook and the agent: it hears events, and ends a job that is stuck."""

    def __init__(self, spec: ClusterSpec) -> None:
        if spec.framework == "tensorflow" and installed_horovod() is None:
            raise SetupError("Horovod is not installed here. Run `hvdnb setup` once.")
        self._spec = spec
        self._our_cycle_time = "HOROVOD_CYCLE_TIME" not in os.environ
        for name, value in (TUNED | find_mpi().environment | {BATCH_VARIABLE: "1"}).items():
            os.environ.setdefault(name, value)
        _avoid_bridges()
        from mpi4py import MPI
        from mpi4py.util import pkl5

        self._mpi, self._world = MPI, MPI.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        if (announced := announced_size()) and announced != self.size:
            raise UsageError(
                f"{announced} processes were started, but MPI's world has {self.size}. Use "
                f"`srun --mpi=pmix`, {find_mpi().mpiexec} or `hvdnb run`."
            )
        # Over a network that leads nowhere, MPI waits for ever.
        reason = (
            f"rank {self.rank} has not reached the others within {_CONTACT_SECONDS} s. "
            f"Name the network between the hosts in {_NETWORK_CHOICE}, or use `hvdnb run`."
        )
        deadline = threading.Timer(_CONTACT_SECONDS, _exit, [reason, 1])
        deadline.start()
        self._comm = pkl5.Intracomm(self._world.Dup())
        deadline.cancel()
        self._events: list[Event] = []
        self._report = JobReport([self.rank])
        self._own_folder: tempfile.TemporaryDirectory[str] | None = None
        self._give_up_at = float("inf")
        self._is_in_step = False

    def share(self, value: Any, root: int = 0) -> Any:
        # A blocking call would spin on every core while a plain cell runs.
        arrival = self._comm.Ibarrier()
        while not arrival.Test():
            time.sleep(_POLL_SECONDS)
        return self._comm.bcast(value, root)

    def collect(self, value: Any) -> list[Any]:
        return self._comm.allgather(value)

    def load(self, environment: Mapping[str, str]) -> dict[str, Any]:
        os.environ.update(environment)
        spec, world = self._spec, self._world
        machines = self.collect((socket.gethostname(), topology := local_topology()))
        placements = [place_rank(rank, machines, spec) for rank in range(self.size)]
        placement = placements[self.rank]
        settle(placement, placements, topology, spec)
        hosts = [host for host, _ in machines]
        address, folder = _own_address(hosts), self._host_folder(hosts)
        self._worker, names, *_ = assemble(
            spec,
            placement,
            topology.gpu_mask,
            world,
            address,
            self._our_cycle_time,
            self._hear,
            folder,
        )
        self._supervisor = self._worker.supervisor
        self._runner = JobRunner(self._worker)
        self._watch_signals()
        if self.rank == 0:
            notes = self._worker.backend.notes
            print(describe_placements(placements, spec), *notes, sep="\n", file=sys.stderr)
        return names

    def run(self, work: Callable[[], None]) -> list[Event]:
        self._events, self._report, self._view = [], JobReport([self.rank]), TextView()
        self._is_in_step = True
        with self._runner.running(JobState("")):
            interrupts.call_user_code(work)
        self._give_up_at = float("inf")
        self._show_progress(final=True)
        self._is_in_step = False
        return [*self._events, self._runner.finished([])]

    def leave(self) -> None:
        if hasattr(self, "_supervisor"):
            self._supervisor.wait_until_idle()
        self.share(None)
        if self._own_folder:
            self._own_folder.cleanup()
        self._mpi.Finalize()

    def _host_folder(self, hosts: list[str]) -> Path:
        """The host's first rank makes it for the others."""
        first = hosts.index(hosts[self.rank])
        if self.rank == first:
            self._own_folder = tempfile.TemporaryDirectory(prefix="hvdnb-job-")
        return Path(self.collect(self._own_folder and self._own_folder.name)[first])

    def _hear(self, event: Event) -> None:
        if isinstance(event, Stalled) and event.place:
            # The outermost frame is the script's call of run_cells.
            event = replace(event, place=event.place.split("\n", 2)[-1])
        if isinstance(event, Progress):
            # One rank's rows would pass for the speed of all, so steps are shown.
            event = replace(event, samples_per_second=None)
        if isinstance(event, Failed | Stalled):
            self._events.append(event)
            self._give_up_in(self._spec.restart_after)
        self._report.add(self.rank, event)
        for notice in self._report.losses.take_notices(is_over=True):
            print(notice, file=sys.stderr, flush=True)
        self._show_progress(final=False)

    def _show_progress(self, final: bool) -> None:
        if self.rank == 0:
            self._view.print_progress(self._report, final)

    def _give_up_in(self, seconds: float) -> None:
        self._give_up_at = min(self._give_up_at, time.monotonic() + seconds)

    def _watch_signals(self) -> None:
        """On a thread, since Python's handlers wait for the main one, which may be blocked."""
        self._signals, self._wakeup = socket.socketpair()
        self._signals.settimeout(0.5)
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGINT, self._interrupt)
        threading.Thread(target=self._watch, name="hvdnb-watchdog", daemon=True).start()

    def _watch(self) -> None:
        while time.monotonic() < self._give_up_at:
            try:
                received = self._signals.recv(1)[0]
            except TimeoutError:
                continue
            job = self._supervisor.job
            # Once the job is released, SIGINT is the supervisor's.
            if received in _STOP_SIGNALS or (received == signal.SIGINT and not job.released):
                if not self._is_in_step:
                    _exit(f"rank {self.rank} got {signal.Signals(received).name}.", 128 + received)
                job.interrupts = 1
                job.changed.set()
                self._give_up_in(SAVE_SECONDS + self._spec.restart_after)
        failure = self._report.failures.get(self.rank)
        cause = f"rank {self.rank} failed:\n{failure.report}\n" if failure else ""
        _exit(f"{cause}Not all ranks could be interrupted, so rank {self.rank} ends the job.", 1)

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        if self._supervisor.job.released:
            interrupts.raise_in_user_code(frame)


def _exit(reason: str, status: int) -> NoReturn:
    """A rank that leaves without finalising MPI makes its launcher end the others."""
    os.write(2, f"hvdnb: {reason}\n".encode(errors="replace"))
    os._exit(status)


def _avoid_bridges() -> None:
    """One such as docker0 has the same address on every host, and Open MPI would try it."""
    bridges = sorted({name for name in local_interfaces().values() if name.startswith(BRIDGES)})
    if bridges and not any(name.startswith("btl") for name in network_parameters(find_mpi())):
        os.environ.update(OMPI_MCA_btl_tcp_if_exclude=",".join(["lo", *bridges]))


def _own_address(hosts: list[str]) -> str:
    own = socket.gethostname()
    other = next((host for host in hosts if host != own), None)
    if other is None:
        return LOOPBACK
    try:
        return source_address(socket.gethostbyname(other))
    except OSError:  # A pod knows only its own name.
        return socket.gethostbyname(own)
