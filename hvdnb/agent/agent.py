"""Does the coordinator's work on one host, and leaves nothing behind when the coordinator goes."""

import os
import re
import shutil
import signal
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdnb.agent import messages
from hvdnb.agent.line import Line
from hvdnb.agent.messages import Topic
from hvdnb.agent.nameless_user import make_up_user
from hvdnb.agent.relay import Relay, daemon_command
from hvdnb.agent.survey import make_host_folder, survey
from hvdnb.agent.usage import Meter
from hvdnb.config.batch_mode import SAVE_SECONDS, is_batch_job
from hvdnb.errors import EndReason, HvdnbError
from hvdnb.placement.claims import Claims, with_claims
from hvdnb.protocol import codec, leftovers
from hvdnb.protocol.cluster_folder import KEY_FOLDER
from hvdnb.protocol.endings import FIRST_CAUSE_FILE, Ending, mpi_start_failure
from hvdnb.protocol.rank_files import RankFiles
from hvdnb.protocol.worker_config import CONFIG_FILE, FOLDER_VARIABLE
from hvdnb.system.children import Child
from hvdnb.system.files import write_privately
from hvdnb.system.logs import LOG_FILE, log, log_to_folder
from hvdnb.system.processes import ProcessId, kill_descendants
from hvdnb.toolchain.mpi.guard import guard_settings
from hvdnb.toolchain.mpi.mpiexec import outside_any_job
from hvdnb.toolchain.mpi.parameters import network_parameters

_POLL_MILLISECONDS = 500
_EXIT_SECONDS = 2.0
_DAEMON_GRACE_SECONDS = 5.0
_SAVING_POLL_SECONDS = 0.5
_RESCUE_POLL_SECONDS = 0.1
_CLOSING_SECONDS = 1.0
# Of each rank's log, this much is saved on the notebook's host at the end.
_SAVED_LOG_BYTES = 256 * 1024
# These describe the agent's own step, and would mislead a worker.
_STEP_VARIABLES = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS", "SLURM_NTASKS", "SLURM_NPROCS")


class _Leaving(Exception):
    """With the ending, unless the coordinator knows it."""

    def __init__(self, text: str = "", reason: EndReason = EndReason.FAILED) -> None:
        self.ending = Ending(reason, text) if text else None


class Agent:
    """Runs one generation of workers: answers the coordinator, and watches what it starts."""

    def __init__(self, line: Line, name: str) -> None:
        self._line = line
        self._send = line.send
        self._name = name
        self._claims: Claims | None = None
        self._children: dict[Child, str] = {}
        self._ended_at: dict[Child, float] = {}
        self._mpi_launcher: Child | None = None
        self._relay: Relay | None = None
        # On another host than the coordinator's: how much of the log that has got.
        self._log_sent: int | None = None
        self._ranks: list[int] = []
        self._rescues = False

    def run(self, cluster_folder: Path, welcome: messages.Welcome) -> None:
        self._may_stay = welcome.may_stay
        with self._tidy_folder(None if welcome.is_remote else cluster_folder) as self._folder:
            self._introduce(welcome)
            while True:
                self._pump()

    @contextmanager
    def _tidy_folder(self, shared: Path | None) -> Iterator[Path]:
        folder = shared or make_host_folder()
        if not shared:
            leftovers.note(ProcessId.of(os.getpid()), [str(folder)])
        try:
            yield folder
        except _Leaving as leaving:
            ending = leaving.ending
        except HvdnbError as error:
            ending = Ending(EndReason.FAILED, f"{self._name}: {error}")
        except Exception:
            text = f"hvdnb failed on {self._name}:\n{traceback.format_exc()}"
            ending = Ending(EndReason.FAILED, text)
        try:
            log.info(
                "leaving: %s", ending.reason if ending else "the coordinator stops or has gone"
            )
            self._send_log()
            saved = [] if shared else self._ranks
            logs = {rank: RankFiles(folder, rank).log_tail(_SAVED_LOG_BYTES)[0] for rank in saved}
            self._send(messages.Leaving(ending, logs))
            if is_batch_job():
                self._let_ranks_save(folder)
            if self._rescues:
                if ending:
                    self._wait_for_rescue(folder)
                self._end_ranks(folder)
            # Asked first, MPI removes its shared-memory files, and workers close theirs.
            for child in self._children:
                child.terminate_group(signal.SIGINT if is_batch_job() else signal.SIGTERM)
            for child in self._children:
                child.wait(_EXIT_SECONDS)
        finally:
            kill_descendants()
            first_cause = self._first_cause(folder)
            self._send_log()
            shutil.rmtree(folder / KEY_FOLDER if shared else folder, ignore_errors=True)
            leftovers.remove(also_of=ProcessId.of(os.getpid()))
            if self._claims:
                self._claims.release()
            if self._relay:
                os.close(self._relay.descriptor)
            self._send(messages.Gone(first_cause, stays=self._may_stay and self._line.is_open))

    def _wait_for_rescue(self, folder: Path) -> None:
        """The coordinator says `Stop` once it has what it can get from the ranks that live."""
        told: list[int] = []
        while self._line.is_open:
            gone = [rank for rank in self._ranks if not RankFiles(folder, rank).is_running()]
            if gone != told:
                self._send(messages.RanksGone(told := gone))
            self._line.wait([], _RESCUE_POLL_SECONDS)
            for child in self._children:
                if output := child.read():
                    self._send(messages.ChildOutput(output))
            if isinstance(self._line.receive(), messages.Stop):
                return
        self._send(messages.RanksGone(self._ranks))

    def _end_ranks(self, folder: Path) -> None:
        """They are out of the reach of MPI's launcher. Each gets a moment to close its files."""
        ranks = [RankFiles(folder, rank) for rank in self._ranks]
        for files in ranks:
            files.mark_ending()
            with suppress(OSError):
                files.process().signal(signal.SIGTERM)
        give_up_at = time.monotonic() + _CLOSING_SECONDS
        while any(files.is_running() for files in ranks) and time.monotonic() < give_up_at:
            time.sleep(0.01)
        for files in ranks:
            with suppress(OSError):
                files.process().signal(signal.SIGKILL)

    def _let_ranks_save(self, folder: Path) -> None:
        """Slurm signals all of a job's processes at once, and kills them only later."""
        ranks = [RankFiles(folder, rank) for rank in self._ranks]
        give_up_at = time.monotonic() + SAVE_SECONDS
        waits = any(files.is_busy() for files in ranks)  # Their signal may still be on its way.
        while waits and time.monotonic() < give_up_at:
            self._send(messages.Saving())
            time.sleep(_SAVING_POLL_SECONDS)
            waits = any(files.may_be_saving() for files in ranks)

    def _introduce(self, welcome: messages.Welcome) -> None:
        self._send(messages.Here(self._name))
        notes = []
        for name, value in welcome.environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        address = self._line.coordinator_address
        log_to_folder(self._folder, "agent")
        self._log_sent = 0 if welcome.is_remote else None
        log.info("reached the coordinator at %s as %s", address, self._name)
        try:
            os.chdir(welcome.working_folder)
        except OSError:
            if not welcome.spec.sync:
                notes.append(
                    f"{self._name} has no folder {welcome.working_folder}, so its workers run in "
                    f"{os.getcwd()}, without the files beside the notebook. --sync copies them."
                )
        self._spec = welcome.spec
        if self._spec.uses_kubernetes:
            make_up_user(self._folder)
        inventory = survey(self._spec, self._folder, address, self._output_of)
        own = (inventory.container_software or inventory.software).python_version
        if own and (notebooks := welcome.python) != own:
            notes.append(
                f"The workers have Python {own}, and the notebook has {notebooks}. Cells work, but "
                "functions and classes sent between them may crash. Use the same version."
            )
        if welcome.is_remote:
            parameters = network_parameters(inventory.software.mpi)
            inventory = replace(inventory, mpi_parameters=parameters)
            if self._spec.interface and "btl_tcp_if_exclude" in parameters:
                notes.append(
                    f"On {self._name}, Open MPI follows your btl_tcp_if_exclude, not --interface."
                )
        if not guard_settings():
            notes.append(
                f"On {self._name} the MPI launcher's ports are open to other users and hosts. "
                "Closing them needs a C compiler, and an HVDNB_CACHE whose path has no space "
                "or colon."
            )
        leftovers.remove()
        self._claims = Claims()
        inventory = replace(inventory, topology=with_claims(inventory.topology))
        self._send(messages.Surveyed(inventory, notes))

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
        log.info("started %s as process %d", command[0], child.process.pid)
        return child

    def _send_log(self) -> None:
        if self._log_sent is None:
            return
        with suppress(OSError), open(self._folder / LOG_FILE, "rb") as file:
            file.seek(self._log_sent)
            if lines := file.read():
                self._log_sent += len(lines)
                self._send(messages.LogLines(lines.decode(errors="replace")))

    def _pump(self) -> None:
        outputs = [child.descriptor for child in self._children if child.is_open]
        relay = [self._relay.descriptor] if self._relay else []
        # A pipe closes just before its process ends.
        wait = _POLL_MILLISECONDS if len(outputs) == len(self._children) else 20
        ready = self._line.wait([*outputs, *relay], wait / 1000)
        if self._line.signal:
            raise _Leaving(f"The workers on {self._name} got {self._line.signal.name}.")
        for child, role in self._children.items():
            self._watch(child, role)
        for rank in self._ranks:
            if ending := RankFiles(self._folder, rank).why_given_up():
                raise _Leaving(ending.text, ending.reason)
        if self._relay and self._relay.descriptor in ready:
            for host, text in self._relay.requests():
                self._send(messages.StartDaemon(host, text))
        self._send_log()
        if message := self._line.receive():
            self._handle(message)

    def _watch(self, child: Child, role: str) -> None:
        status = child.process.poll()
        if output := child.read():
            self._send(messages.ChildOutput(output))
            for line in child.tail.split("\n")[:-1]:
                if ending := Ending.from_line(line):
                    raise _Leaving(ending.text, ending.reason)
        if not role or status is None:
            return
        # A daemon's mpiexec has more to say. After an abort, though, Intel's waits for the relay.
        has_waited = (
            time.monotonic()
            > self._ended_at.setdefault(child, time.monotonic()) + _DAEMON_GRACE_SECONDS
        )
        if status or has_waited or child is self._mpi_launcher:
            raise _Leaving(f"{role} exited with status {status}:\n{child.words}")

    def _first_cause(self, folder: Path) -> Ending | None:
        if (folder / FIRST_CAUSE_FILE).exists():
            return Ending(EndReason.WORKER_DIED, (folder / FIRST_CAUSE_FILE).read_text())
        text = self._init_failure(folder)
        return Ending(EndReason.FAILED, text) if text else None

    def _init_failure(self, folder: Path) -> str | None:
        """Hydra kills all ranks when one aborts, so no sentinel can tell of it."""
        for files in (RankFiles(folder, rank) for rank in self._ranks):
            with suppress(OSError), files.stderr.open(errors="replace") as stderr:
                if found := re.search(r"(?s)Fatal error in \w*_Init.*", stderr.read(4096)):
                    return mpi_start_failure(self._name, found[0].strip())
        return None

    def _handle(self, message: messages.ToAgent) -> None:
        if not isinstance(message, messages.Ping):
            log.debug("got %s", type(message).__name__)
        match message:
            case messages.Prepare():
                self._prepare(message.plan)
            case messages.WriteFile():
                write_privately(self._folder / message.name, message.text)
            case messages.StartMpiexec():
                self._start_mpiexec(message.command, message.needs_relay)
            case messages.StartDaemon():
                command = daemon_command(message.text, self._mpiexec)
                self._start(command, f"MPI's daemon on {self._name}", self._environment)
            case messages.Ask():
                self._send(messages.Answer(message.rank, self._answer(message), message.asker))
            case messages.Stop():
                raise _Leaving

    def _prepare(self, plan: messages.HostPlan) -> None:
        placements = list(plan.config.placements.values())
        assert self._claims
        self._claims.take(placements, pinned=not self._spec.no_bind)
        self._mpiexec = plan.config.mpiexec
        self._meter = Meter(self._folder, placements)
        self._ranks = [placement.rank for placement in placements]
        job_variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("SLURM_") and name not in _STEP_VARIABLES
        }
        config = replace(plan.config, job_variables=job_variables, agent=ProcessId.of(os.getpid()))
        self._rescues = config.rescues
        write_privately(self._folder / CONFIG_FILE, codec.encode(config))
        self._environment = plan.defaults | outside_any_job(os.environ) | plan.settings
        self._environment |= guard_settings(plan.peers) | {FOLDER_VARIABLE: str(self._folder)}

    def _start_mpiexec(self, command: list[str], needs_relay: bool) -> None:
        environment = self._environment.copy()
        if needs_relay:
            self._relay = Relay(self._folder)
            environment["PATH"] = f"{environment.get('PATH', os.defpath)}:{self._relay.folder}"
        self._mpi_launcher = self._start(command, "The MPI launcher", environment)

    def _answer(self, question: messages.Ask) -> Any:
        files = RankFiles(self._folder, question.rank)
        with suppress(OSError):
            match question.operation:
                case Topic.INTERRUPT:
                    files.process().signal(signal.SIGINT)
                case Topic.STACK:
                    return files.stack_by_signal()
                case Topic.USAGE:
                    return list(self._meter.read())
                case Topic.LOG:
                    return [*files.log_tail(question.size), str(files.log)]
        return None
