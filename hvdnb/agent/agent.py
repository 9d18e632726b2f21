"""Does the coordinator's work on one host, and leaves nothing behind when the coordinator goes."""

import json
import os
import re
import shutil
import signal
import sysconfig
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import zmq

from hvdnb.agent.nameless_user import make_up_user
from hvdnb.agent.relay import Relay, daemon_command
from hvdnb.agent.survey import make_host_folder, survey
from hvdnb.agent.ticket import Message
from hvdnb.agent.usage import Meter
from hvdnb.config.batch_mode import SAVE_SECONDS, is_batch_job
from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import HvdnbError
from hvdnb.placement.claims import Claims, with_claims
from hvdnb.placement.layout import Placement
from hvdnb.protocol.cluster_folder import KEY_FOLDER, write_privately
from hvdnb.protocol.events import FIRST_CAUSE_FILE, LAST_WORDS
from hvdnb.protocol.rank_files import RankFiles
from hvdnb.protocol.worker_config import CONFIG_FILE, FOLDER_VARIABLE
from hvdnb.system.children import Child
from hvdnb.system.processes import adopt_orphans, kill_descendants
from hvdnb.toolchain.mpi.guard import guard_settings
from hvdnb.toolchain.mpi.mpiexec import outside_any_job

_POLL_MILLISECONDS = 500
_EXIT_SECONDS = 2.0
_DAEMON_GRACE_SECONDS = 5.0
_SAVING_POLL_SECONDS = 0.5
# Of each rank's log, this much is saved on the notebook's host at the end.
_SAVED_LOG_BYTES = 256 * 1024
# These describe the agent's own step, and would mislead a worker.
_STEP_VARIABLES = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS", "SLURM_NTASKS", "SLURM_NPROCS")


class _Leaving(Exception):
    """With the reason, unless the coordinator knows it."""


class Agent:
    def __init__(self, line: zmq.Socket, name: str, coordinator_address: str) -> None:
        self._line = line
        self._hung_up = line.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._name = name
        self._coordinator_address = coordinator_address
        self._children: dict[Child, str] = {}
        self._ended_at: dict[Child, float] = {}
        self._relay: Relay | None = None
        self._ranks: list[int] = []
        self._signal: int | None = None

    def run(self, cluster_folder: Path, welcome: Message) -> None:
        adopt_orphans()
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda number, _: setattr(self, "_signal", number))
        with self._tidy_folder(None if welcome["is_remote"] else cluster_folder) as self._folder:
            self._introduce(welcome)
            while True:
                self._pump()

    @contextmanager
    def _tidy_folder(self, shared: Path | None) -> Iterator[Path]:
        folder = shared or make_host_folder()
        try:
            yield folder
        except (_Leaving, HvdnbError) as error:
            reason = str(error) if isinstance(error, _Leaving) else f"{self._name}: {error}"
        except Exception:
            reason = f"hvdnb failed on {self._name}:\n{traceback.format_exc()}"
        try:
            saved = [] if shared else self._ranks
            logs = {rank: RankFiles(folder, rank).log_tail(_SAVED_LOG_BYTES)[0] for rank in saved}
            self._send("leaving", reason=reason, logs=logs)
            if is_batch_job():
                self._let_ranks_save(folder)
            # Asked first, MPI removes its shared-memory files, and workers close theirs.
            for child in self._children:
                child.terminate_group(signal.SIGINT if is_batch_job() else signal.SIGTERM)
            for child in self._children:
                child.wait(_EXIT_SECONDS)
        finally:
            kill_descendants()
            cause = folder / FIRST_CAUSE_FILE
            first_cause = cause.read_text() if cause.exists() else self._init_failure(folder)
            shutil.rmtree(folder / KEY_FOLDER if shared else folder, ignore_errors=True)
            self._send("gone", first_cause=first_cause)
            zmq.Context.instance().destroy(linger=1000)

    def _let_ranks_save(self, folder: Path) -> None:
        """Slurm signals all of a job's processes at once, and kills them only later."""
        ranks = [RankFiles(folder, rank) for rank in self._ranks]
        give_up_at = time.monotonic() + SAVE_SECONDS
        waits = any(files.is_busy() for files in ranks)  # Their signal may still be on its way.
        while waits and time.monotonic() < give_up_at:
            self._send("saving")
            time.sleep(_SAVING_POLL_SECONDS)
            waits = any(files.may_be_saving() for files in ranks)

    def _introduce(self, welcome: Message) -> None:
        self._send("here", name=self._name)
        notes = []
        os.environ.update(welcome["environment"])
        try:
            os.chdir(welcome["working_folder"])
        except OSError:
            notes.append(
                f"{self._name} has no folder {welcome['working_folder']}, so its workers run in "
                f"{os.getcwd()}, without the files beside the notebook."
            )
        self._spec = ClusterSpec.from_options(welcome["spec"])
        own = sysconfig.get_python_version()
        if (notebooks := welcome.get("python", own)) != own and not self._spec.container:
            notes.append(
                f"The workers have Python {own}, and the notebook has {notebooks}. Cells work, but "
                "functions and classes sent between them may crash. Use the same version."
            )
        if self._spec.uses_kubernetes:
            make_up_user(self._folder)
        inventory = survey(self._spec, self._folder, self._coordinator_address, self._output_of)
        if not guard_settings():
            notes.append(
                f"On {self._name} the MPI launcher's ports are open to other users and hosts. "
                "Closing them needs a C compiler, and an HVDNB_CACHE whose path has no space "
                "or colon."
            )
        self._claims = Claims()
        inventory = replace(inventory, topology=with_claims(inventory.topology))
        self._send("inventory", inventory=asdict(inventory), notes=notes)

    def _output_of(self, command: list[str]) -> str:
        child = self._start(command, "", os.environ.copy())
        while child.process.poll() is None:
            self._pump()
        child.read()
        del self._children[child]
        return child.tail

    def _start(self, command: list[str], role: str, environment: dict[str, str]) -> Child:
        # The child inherits the mask. At Slurm's SIGTERM, mpiexec would kill the ranks at once.
        blocked = {signal.SIGTERM} if role and is_batch_job() else set()
        signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        try:
            child = Child(command, env=environment, process_group=0)
        except OSError as error:
            raise _Leaving(f"A process could not be started on {self._name}: {error}.") from None
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)
        self._children[child] = role
        return child

    def _send(self, type: str, **fields: Any) -> None:
        with suppress(zmq.Again):  # The coordinator has gone.
            self._line.send_json({"type": type, **fields}, zmq.NOBLOCK)

    def _pump(self) -> None:
        outputs = [child.descriptor for child in self._children if child.is_open]
        relay = [self._relay.descriptor] if self._relay else []
        # A pipe closes just before its process ends.
        wait = _POLL_MILLISECONDS if len(outputs) == len(self._children) else 20
        ready = zmq.select([self._line, self._hung_up, *outputs, *relay], [], [], wait / 1000)[0]
        if self._signal:
            raise _Leaving(f"The workers on {self._name} got {signal.Signals(self._signal).name}.")
        for child, role in self._children.items():
            self._watch(child, role)
        if self._relay and self._relay.descriptor in ready:
            for host, text in self._relay.requests():
                self._send("daemon", host=host, text=text)
        if self._line in ready:
            order = json.loads(self._line.recv())
            getattr(self, f"_on_{order.pop('type')}")(**order)
        elif self._hung_up in ready:
            raise _Leaving

    def _watch(self, child: Child, role: str) -> None:
        status = child.process.poll()
        if output := child.read():
            self._send("output", text=output)
            for line in child.tail.split("\n")[:-1]:
                if line.startswith(LAST_WORDS):
                    raise _Leaving(json.loads(line.removeprefix(LAST_WORDS)))
        if not role or status is None:
            return
        # A daemon's mpiexec has more to say. After an abort, though, Intel's waits for the relay.
        has_waited = (
            time.monotonic()
            > self._ended_at.setdefault(child, time.monotonic()) + _DAEMON_GRACE_SECONDS
        )
        if status or has_waited or role.startswith("The MPI launcher"):
            raise _Leaving(f"{role} exited with status {status}:\n{child.words}")

    def _init_failure(self, folder: Path) -> str | None:
        """Hydra kills all ranks when one aborts, so no sentinel can tell of it."""
        for files in (RankFiles(folder, rank) for rank in self._ranks):
            with suppress(OSError), files.stderr.open(errors="replace") as stderr:
                if found := re.search(r"(?s)Fatal error in \w*_Init.*", stderr.read(4096)):
                    return (
                        f"MPI could not start on {self._name}. {found[0].strip()}\n"
                        "Check MPI's network settings, such as FI_PROVIDER, and --interface."
                    )
        return None

    def _on_prepare(
        self, orders: Message, defaults: dict[str, str], settings: dict[str, str], peers: list[str]
    ) -> None:
        placements = [Placement(**fields) for fields in orders["placements"].values()]
        self._claims.take(placements, pinned=not self._spec.no_bind)
        self._mpiexec = orders["mpiexec"]
        self._meter = Meter(self._folder, placements)
        self._ranks = [placement.rank for placement in placements]
        orders["job_variables"] = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("SLURM_") and name not in _STEP_VARIABLES
        }
        self._on_file(CONFIG_FILE, json.dumps(orders))
        self._environment = defaults | outside_any_job(os.environ) | settings
        self._environment |= guard_settings(peers) | {FOLDER_VARIABLE: str(self._folder)}

    def _on_file(self, name: str, text: str) -> None:
        write_privately(self._folder / name, text)

    def _on_mpiexec(self, command: list[str], needs_relay: bool) -> None:
        environment = self._environment.copy()
        if needs_relay:
            self._relay = Relay(self._folder)
            environment["PATH"] = f"{environment.get('PATH', os.defpath)}:{self._relay.folder}"
        self._start(command, "The MPI launcher", environment)

    def _on_daemon(self, text: str) -> None:
        command = daemon_command(text, self._mpiexec)
        self._start(command, f"MPI's daemon on {self._name}", self._environment)

    def _on_ask(self, asker: str, operation: str, rank: int, size: int = 0) -> None:
        answer: Any = None
        files = RankFiles(self._folder, rank)
        with suppress(OSError):
            if operation == "interrupt":
                files.process().signal(signal.SIGINT)
            elif operation == "stack":
                answer = files.stack_by_signal()
            elif operation == "usage":
                answer = [asdict(usage) for usage in self._meter.read()]
            else:
                answer = [*files.log_tail(size), str(files.log)]
        self._send("answer", asker=asker, rank=rank, answer=answer)

    def _on_ping(self) -> None:
        """That it could be sent tells the coordinator all it wants to know."""

    def _on_stop(self) -> None:
        raise _Leaving
