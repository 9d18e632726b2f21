"""This user's clusters: a private folder each, with a record, the keys and the logs."""

import json
import logging
import secrets
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from filelock import FileLock
from platformdirs import user_state_path

from hvdnb.config.spec import ClusterSpec
from hvdnb.config.values import format_duration
from hvdnb.coordinator.state import (
    HEARTBEAT_FILE,
    HEARTBEAT_SECONDS,
    LEFT_BEHIND,
    RESTART_SIGNAL,
    State,
    Successor,
)
from hvdnb.errors import ClusterError, EndReason, UsageError, suggestion
from hvdnb.protocol import codec
from hvdnb.protocol.cluster_folder import RECORDER_FILE, RESCUE_FOLDER
from hvdnb.protocol.endings import END_FILE, Ending
from hvdnb.system.files import write_privately
from hvdnb.system.logs import log_to_folder
from hvdnb.system.processes import ProcessId

FORMAT = 1
_RECORD_FILE = "cluster.json"
_COORDINATOR_KEY = "keeper"  # As format 1 names it.
_KEEP_LOGS_SECONDS = 7 * 86400
_KEEP_LOGS_OF = 20
_KEEP_RESCUE_SECONDS = 3 * 86400
# Generous, since the hosts' clocks may differ.
_SILENT_SECONDS = 10 * HEARTBEAT_SECONDS
# A busy Slurm can take most of this to cancel a job.
_STOP_SECONDS = 90
_RECORDER_SECONDS = 10


@dataclass(frozen=True)
class Record:
    """What is known of a cluster without connecting to it."""

    folder: Path
    name: str
    host: str
    started: float
    coordinator: ProcessId
    spec: ClusterSpec

    def save(self) -> None:
        # Values given with --env may be secrets; the file is as private as the keys beside it.
        fields = {"format": FORMAT, **asdict(self)}
        del fields["folder"]
        fields[_COORDINATOR_KEY] = fields.pop("coordinator")
        write_privately(self.folder / _RECORD_FILE, json.dumps(fields))

    @cached_property
    def log(self) -> logging.Logger:
        """Writes to this cluster's log, since a notebook may have several."""
        return log_to_folder(self.folder, "client", logging.Logger("hvdnb"))

    def state(self) -> State:
        return State.read(self.folder)

    def recorder(self) -> ProcessId | None:
        """The process that records a kept cluster's cells, while it lives."""
        with suppress(OSError, ValueError):
            process = codec.decode((self.folder / RECORDER_FILE).read_text(), ProcessId)
            return process if process.is_alive() else None
        return None

    @property
    def is_here(self) -> bool:
        """A home folder may be shared with other hosts, whose process ids mean nothing here."""
        return self.host == socket.gethostname()

    def has_lost_coordinator(self) -> bool:
        if self.is_here:
            return not self.coordinator.is_alive()
        try:
            return (self.folder / HEARTBEAT_FILE).stat().st_mtime < time.time() - _SILENT_SECONDS
        except OSError:  # An earlier release's does not beat.
            return (self.folder / END_FILE).exists()

    def ending(self) -> Ending | None:
        """None while it runs."""
        is_lost = self.has_lost_coordinator()
        ending = Ending.read(self.folder)
        if is_lost and not ending:
            return Ending(EndReason.FAILED, "The workers' coordinator process has ended.")
        return ending

    def why_ended(self) -> str | None:
        ending = self.ending()
        return ending.text if ending else None

    def ended_at(self) -> float:
        """For a cluster that has ended. After a killed coordinator, this is its last heartbeat."""
        for name in (END_FILE, HEARTBEAT_FILE):
            with suppress(OSError):
                return (self.folder / name).stat().st_mtime
        return self.started

    def follows(self, earlier: "Record") -> bool:
        """Whether this was started after that one's end, with its options."""
        return earlier.has_options(self.spec) and self.started > earlier.ended_at()

    def has_options(self, spec: ClusterSpec) -> bool:
        """Whatever the names."""
        return replace(spec, name=self.spec.name) == self.spec

    def held_until(self) -> float | None:
        """For workers that have ended: the Unix time until which their hosts are kept."""
        if Successor.was_taken(self.folder) or self.has_lost_coordinator():
            return None
        return self.state().held_until

    def describe_hold(self) -> str:
        if not (until := self.held_until()):
            return ""
        left = format_duration(max(0, until - time.time()))
        return f"{self.state().job} is kept for {left}, so that a restart need not queue"

    def stop(self) -> None:
        """Returns when all of the cluster's processes are gone, and its hosts given back."""
        self._signal(signal.SIGTERM)
        self._wait_while(self._has_coordinator)
        self._await_recorder()
        if remark := self.left_behind():
            print(f"hvdnb: {remark}", file=sys.stderr, flush=True)

    def left_behind(self) -> str:
        """What to tell the user, if the scheduler did not take the job back."""
        with suppress(OSError):
            return (self.folder / LEFT_BEHIND).read_text()
        return ""

    def stop_workers(self) -> None:
        """For a restart: hosts that had to be queued for are kept for a while."""
        if not self.state().can_restart:
            self.stop()
        elif not self.ending():
            self._signal(RESTART_SIGNAL)
        self.await_end()

    def await_end(self) -> None:
        """Returns when the workers are gone."""
        self._wait_while(
            lambda: self._has_coordinator() and not (self.held_until() and self.ending())
        )

    def _await_recorder(self) -> None:
        """It ends by itself, once it has written down what became of a running cell."""
        kill_at = time.monotonic() + _RECORDER_SECONDS
        while recorder := self.recorder():
            if time.monotonic() > kill_at:
                recorder.signal(signal.SIGKILL)
            time.sleep(0.02)

    def _has_coordinator(self) -> bool:
        """Once it has gone on to other workers, it is no longer this cluster's to signal."""
        return self.coordinator.is_alive() and not Successor.was_taken(self.folder)

    def _signal(self, number: signal.Signals) -> None:
        if not self.is_here:
            raise UsageError(f"{self.name} runs on {self.host}. Stop it there.")
        if self._has_coordinator():
            self.log.info("sending %s to the coordinator", number.name)
            self.coordinator.signal(number)

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        kill_at = time.monotonic() + _STOP_SECONDS
        while condition():
            if time.monotonic() > kill_at:
                self.coordinator.signal(signal.SIGKILL)  # Its descendants die with it.
            time.sleep(0.02)


def _root() -> Path:
    return user_state_path("hvdnb") / "clusters"


def load(folder: Path) -> Record | None:
    try:
        fields = json.loads((folder / _RECORD_FILE).read_text())
        if fields["format"] != FORMAT:
            return None
        return Record(
            folder=folder,
            name=fields["name"],
            host=fields["host"],
            started=float(fields["started"]),
            coordinator=ProcessId(*fields[_COORDINATOR_KEY]),
            spec=ClusterSpec.from_options(fields["spec"]),
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def all_records() -> list[Record]:
    """Running and ended ones, the oldest first."""
    records = filter(None, map(load, _root().glob("*/")))
    return sorted(records, key=lambda record: record.started)


def running() -> list[Record]:
    return [record for record in all_records() if record.why_ended() is None]


def holding() -> list[Record]:
    """Those whose workers have ended, and whose hosts are kept for a restart."""
    return [record for record in all_records() if record.ending() and record.held_until()]


def find(name: str, also_holding: bool = False) -> Record:
    candidates = [*holding(), *running()] if also_holding else running()
    records = {record.name: record for record in candidates}
    if name in records:
        return records[name]
    ended = [record for record in all_records() if record.name == name]
    hint = suggestion(name, records) if records else "No cluster of yours is running."
    if ended:
        hint = ended[-1].why_ended() or ""
        if (ended[-1].folder / RESCUE_FOLDER).exists():
            hint += " %hvd recover brings back the variables that were rescued."
    raise UsageError(f"No cluster named {name!r} is running. {hint}")


def new_folder() -> Path:
    """Where a new cluster would live. Nothing is created."""
    return _root() / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def check_name_is_free(name: str | None) -> None:
    if any(record.name == name for record in running()):
        raise UsageError(
            f"A cluster named {name!r} is running. Use `%hvd attach {name}`, "
            f"`hvdnb stop {name}`, or another --name."
        )


@contextmanager
def claim(folder: Path, name: str | None) -> Iterator[str]:
    """Creates the folder and yields a free name, which nobody else can take inside the block."""
    lock = FileLock(_root() / "lock")
    try:
        with suppress(OSError):  # Some home folders have no locks, and this one only guards a name.
            _root().mkdir(mode=0o700, parents=True, exist_ok=True)
            lock.acquire()
        check_name_is_free(name)
        _prune()
        _make(folder)
        yield name or f"hvd-{folder.name[-6:]}"
    finally:
        lock.release()


def _make(folder: Path) -> None:
    try:
        _root().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700)
    except OSError as error:
        raise ClusterError(
            f"{_root()} cannot be written ({error}). Set XDG_STATE_HOME to a folder of yours."
        ) from None


def _prune() -> None:
    ended = [record for record in all_records() if record.has_lost_coordinator()]
    for later_ones, record in enumerate(sorted(ended, key=Record.ended_at, reverse=True)):
        age, rescue = time.time() - record.ended_at(), record.folder / RESCUE_FOLDER
        if age > _KEEP_RESCUE_SECONDS:
            shutil.rmtree(rescue, ignore_errors=True)
        if (later_ones >= _KEEP_LOGS_OF or age > _KEEP_LOGS_SECONDS) and not rescue.exists():
            shutil.rmtree(record.folder, ignore_errors=True)
