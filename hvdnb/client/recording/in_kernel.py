"""The part of the kernel that runs a cell: it begins the entry, and ends it or hands it over."""

import numbers
import os
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hvdnb.client.cell import Cell
from hvdnb.client.recording.handover import Handover
from hvdnb.client.recording.scribe import Manner, Scribe
from hvdnb.client.redaction import public_options, secrets_of, secrets_of_process
from hvdnb.client.registry import Record
from hvdnb.journal.run import Run
from hvdnb.journal.store import Journal, Unreadable
from hvdnb.system.processes import ProcessId

_RECORDER_SECONDS = 2.0
_has_complained = False


class Recording:
    """Of the cells that this process runs on one launch of the workers."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._me = ProcessId.of(os.getpid())
        self._secrets = secrets_of(record)
        self._options = public_options(record)
        self._recorder = record.recorder()

    def begin(
        self, job: str, cell: Cell, ranks: Sequence[int], folder: str, hands_over: bool = True
    ) -> Scribe:
        """With `hands_over`, a kept cluster's recorder ends the entry if this process cannot."""
        run = Run(
            folder=folder,
            notebook=os.environ.get("JPY_SESSION_NAME"),
            source=cell.source,
            per_trial=cell.per_trial,
            inputs={k: text for k, v in cell.inputs.items() if (text := _as_setting(v))},
            cluster=self._record.name,
            options=self._options,
            ranks=list(ranks),
            started=time.time(),
            host=socket.gethostname(),
            writers=[self._me, self._recorder] if self._recorder and hands_over else [self._me],
        )
        manner = Manner(
            shown_ranks=[cell.show] if isinstance(cell.show, int) else list(ranks),
            merges=cell.show != "all",
            checks_drift=cell.checks_drift,
            secrets=[*self._secrets, *secrets_of_process()],
        )
        # The cells of a folder that has been deleted go to the root's journal.
        scribe = Scribe(Journal.of(folder or "/"), run, manner)
        scribe.begin()
        if hands_over:
            self._hand_over(job, scribe, self._me)
        complain_once(scribe)
        return scribe

    def leave(self, job: str, scribe: Scribe) -> None:
        """For a cell that goes on without this process."""
        scribe.close(writers=[each for each in scribe.run.writers if each != self._me])
        if scribe.run.writers:
            self._hand_over(job, scribe, None)

    def await_recorder(self, job: str) -> None:
        """After a cell that was begun elsewhere, so that the journal has its end as well."""
        handover = Handover.read(self._record.folder)
        if not (handover and handover.job == job):
            return
        journal, give_up_at = Journal(Path(handover.journal)), time.monotonic() + _RECORDER_SECONDS
        with suppress(Unreadable):
            while (run := journal.read(handover.run.id)) and run.status == "running":
                if time.monotonic() > give_up_at:
                    return
                time.sleep(0.02)

    def _hand_over(self, job: str, scribe: Scribe, kernel: ProcessId | None) -> None:
        if not self._recorder:
            return
        handover = Handover(job, str(scribe.journal.path), scribe.run, scribe.manner, kernel)
        try:
            handover.write(self._record.folder)
        except OSError as error:
            scribe.problem = error


def _as_setting(value: object) -> str:
    """Only numbers, since a text may be a password."""
    return str(value) if isinstance(value, numbers.Number) else ""


def complain_once(scribe: Scribe) -> None:
    global _has_complained
    if scribe.problem and not _has_complained:
        _has_complained = True
        print(
            f"hvdnb: cells run as usual, but %hvd history misses them, since {scribe.journal.path} "
            f"cannot be written ({scribe.problem.strerror}). Make room there, or set "
            "XDG_STATE_HOME to a folder of yours.",
            file=sys.stderr,
        )
