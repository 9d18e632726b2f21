"""Takes one job at a time to a launch of the workers, and follows it to its end."""

import fcntl
import os
import secrets
import sys
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any

from IPython.core.getipython import get_ipython
from msgspec import UNSET

from hvdnb import serialization
from hvdnb.client import timeline, transfer
from hvdnb.client.cell import Cell
from hvdnb.client.connection import Connection
from hvdnb.client.diagnosis import diagnose, drift_warnings
from hvdnb.client.file_sync import CallOnRanks, FileSync
from hvdnb.client.interrupts import on_interrupt
from hvdnb.client.job import Job
from hvdnb.client.kernel_exit import InterruptRelay
from hvdnb.client.prompts import Prompts
from hvdnb.client.recording.in_kernel import Recording, complain_once
from hvdnb.client.recovery.store import Store
from hvdnb.client.registry import Record
from hvdnb.client.sweep.job import SweepJob
from hvdnb.client.sweep.search import Search
from hvdnb.client.time_limit import TimeLimit
from hvdnb.client.view import TextView
from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import ClusterError, HvdnbError, Interrupted, UsageError
from hvdnb.protocol.cluster_folder import TURN_FILE
from hvdnb.protocol.requests import Interrupt, JobRequest, Surroundings
from hvdnb.serialization import import_path

_REFRESH_SECONDS = 0.1
_LAST_EVENTS_SECONDS = 2.0


class Unresponsive(Exception):
    """Some ranks could not be freed, so the workers must be replaced."""


class Runner:
    """Submits jobs over one connection, and turns their outcome into results or errors."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.job: Job | None = None
        self._time_limit = TimeLimit(connection.record)
        self._files = FileSync(connection.record.spec.sync, connection.placements)
        # How many of the notebook's `%env` lines the workers have had.
        self._variables_sent = 0
        self._turn = open(connection.record.folder / TURN_FILE, "w")  # noqa: SIM115
        self._recording = Recording(connection.record)
        own = serialization.keras_version()
        self.same_keras = all(info.keras in (own, UNSET) for info in connection.workers)
        # After an attach, a cell of the previous notebook may still be running.
        busy = [info for info in connection.workers if info.job]
        self._foreign_trials = [info for info in busy if info.is_in_trial]
        if busy and not self._foreign_trials:
            self.job = Job(connection, busy[0].job or "", range(connection.size)).start()
        else:
            connection.ignore_events()
        self._adopted = self.job

    def close(self) -> None:
        job, self.job = self.job, None
        if job and job.scribe:
            if self.connection.record.ending():
                job.done.wait(_LAST_EVENTS_SECONDS)  # Its thread writes down the loss.
            if not job.done.is_set():
                self._recording.leave(job.id, job.scribe)
        self.connection.close()
        self._turn.close()

    def take_turn(self) -> None:
        """Jobs from two notebooks could reach the ranks in different orders."""
        try:
            fcntl.flock(self._turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                "Another notebook is running a cell on these workers. Try again when it is done."
            ) from None
        except OSError:
            pass  # Some home folders have no locks. The manual says what that costs.
        while self._foreign_trials:  # Their notebook has gone, so nobody can take their results.
            info = self._foreign_trials.pop()
            self.connection.send([info.rank], Interrupt(info.job or ""))

    def end_turn(self) -> None:
        with suppress(OSError, ValueError):
            fcntl.flock(self._turn, fcntl.LOCK_UN)

    def submit(
        self,
        kind: type[JobRequest],
        ranks: Sequence[int],
        sizes: list[int] | None = None,
        cell: Cell | None = None,
        **fields: Any,
    ) -> Job:
        """`sizes` are of the parts uploaded to rank 0 for all ranks, and `fields` of `kind`.

        A job that is a `cell` goes into the journal.
        """
        connection = self.connection
        request = kind(ranks=list(ranks), sizes=sizes, **self.new_job(), **fields)
        with on_interrupt(None):
            scribe = None
            if cell:
                scribe = self._recording.begin(request.job, cell, ranks, request.notebook.folder)
            show = cell.show if cell else "merged"
            job = self.job = Job(connection, request.job, ranks, show, scribe).start()
            job.replies = connection.send(range(connection.size), request)
        return job

    def new_job(self) -> dict[str, Any]:
        """The fields that every `JobRequest` has."""
        paths = _import_path(self.connection.record.spec)
        notebook = Surroundings(_working_folder(), paths, _reloads_modules())
        return {"job": secrets.token_hex(8), "notebook": notebook, "same_keras": self.same_keras}

    def submit_sweep(self, search: Search, groups: list[list[int]], cell: Cell) -> SweepJob:
        fields, ranks = self.new_job(), [rank for group in groups for rank in group]
        with on_interrupt(None):
            folder = fields["notebook"].folder
            scribe = self._recording.begin(fields["job"], cell, ranks, folder, hands_over=False)
            job = self.job = SweepJob(self.connection, fields, search, groups, scribe)
            job.checks_drift = cell.checks_drift
            return job.start()

    def bring_up_to_date(self, call: CallOnRanks, variables: Sequence[str]) -> None:
        """`variables` are the names that `%env` has set, in order."""
        self._files.update(call, _working_folder())
        if names := os.environ.keys() & variables[self._variables_sent :]:
            call("os:environ.update", {name: os.environ[name] for name in names})
        self._variables_sent = len(variables)

    def upload(self, rank: int, values: dict[str, Any]) -> list[int]:
        parts = serialization.pack(values, self.same_keras)
        transfer.upload(self.connection, rank, parts)
        return [part.nbytes for part in parts]

    def follow(
        self, view: TextView, notebook_names: Container[str], debugged_rank: int | None = None
    ) -> Job:
        """Shows the current job until it ends, and raises its first cause of failure."""
        job = self.job
        assert job
        # A sweep cannot go on without its notebook.
        outlives_kernel = self.connection.record.spec.keep and not isinstance(job, SweepJob)
        interrupts = InterruptRelay(job, outlives_kernel)
        prompts = Prompts(job, self.connection, view, debugged_rank)
        with on_interrupt(interrupts.hear):
            self._time_limit.warn()
            while not job.done.wait(prompts.pause or _REFRESH_SECONDS):
                interrupts.check()
                self._time_limit.warn()
                view.refresh(job)
                prompts.serve()
            self.job = None
            view.refresh(job, final=True)
            if job.scribe:
                complain_once(job.scribe)
            elif job is self._adopted:
                self._recording.await_recorder(job.id)
        job.when_over()
        error = diagnose(job, notebook_names)
        if interrupts.is_holding and not error:  # The job was quicker, but Run All has to stop.
            error = Interrupted("Stopped, after the workers had finished.")
        if failure := job.loss or error:
            self.connection.record.log.info("job %s ended in %s", job.id, type(failure).__name__)
        if job.unresponsive:
            cause = f"{error.cause}\n\n" if isinstance(error, HvdnbError) else ""
            raise Unresponsive(cause + job.unresponsive)
        if job.loss:
            advice = f"\n{restart_advice(self.connection.record)}"
            raise ClusterError(job.loss.cause, reason=job.loss.reason, notebook_advice=advice)
        if job.timeline:  # Also of a cell that failed or was stopped.
            print(timeline.save(self.connection, job.ranks, job.timeline), flush=True)
        if error:
            raise error
        for warning in drift_warnings(job) if job.checks_drift else ():
            print(warning, file=sys.stderr)
        return job

    def results(self, job: Job) -> list[dict[str, Any]]:
        downloads = [
            transfer.download(self.connection, rank, job.finished[rank].parts) for rank in job.ranks
        ]
        return [transfer.rebuild(self.connection, parts) for parts in downloads]


def restart_advice(record: Record) -> str:
    if Store(record.folder).exists() or (record.state().is_rescuing and not record.ending()):
        advice = (
            "%hvd recover starts new workers, with the variables that were rescued. "
            "%hvd restart starts them without."
        )
    else:
        advice = "The workers' variables are lost. Use %hvd restart for new workers."
    if hold := record.describe_hold():
        advice += f" {hold}; %hvd stop gives it up."
    return advice


def _import_path(spec: ClusterSpec) -> list[str]:
    has_own_packages = bool(spec.python or spec.container or spec.uses_kubernetes)
    return import_path.describe(has_own_packages)


def _reloads_modules() -> bool:
    """Whether the notebook has `%autoreload 2` on."""
    shell = get_ipython()
    magics = shell and shell.magics_manager.registry.get("AutoreloadMagics")
    return bool(magics and magics._reloader.enabled and magics._reloader.check_all)


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""
