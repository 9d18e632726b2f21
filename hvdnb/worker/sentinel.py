"""A small parent for each worker that says how it died, in the same words under any MPI.

MPI's launcher ends all ranks when its own child ends, and kills that child's process group when
a host is lost. Where variables are to be rescued, the sentinel therefore waits after a death, and
stands outside that group with its worker. The launcher's child is then one more process.
"""

import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

from hvdnb.config.batch_mode import is_batch_job
from hvdnb.errors import EndReason
from hvdnb.protocol.endings import FIRST_CAUSE_FILE, Ending, mpi_start_failure
from hvdnb.protocol.rank_files import RankFiles
from hvdnb.system.files import read_end
from hvdnb.system.logs import log
from hvdnb.system.processes import ProcessId, die_with_parent
from hvdnb.worker.memory_kills import MemoryKills
from hvdnb.worker.rescue import mpi_aborts

_WATCHED = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT}
# By then the agent has usually learnt why the launcher has let go.
_ORPHAN_SECONDS = 4.0
# If that is why MPI has failed, it is known by then, and it is what the user should be told.
_PEERS_DEATH_SECONDS = 2.0


def fork_watched_worker(rank: int, host: str, folder: Path, agent: ProcessId | None) -> None:
    """Returns in the worker. With `agent`, the worker outlasts the launcher, but not that agent."""
    files = RankFiles(folder, rank)
    who = f"rank {rank} on {host}"
    if agent:
        _leave_launchers_group()
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    worker = os.fork()
    if worker == 0:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _WATCHED)
        die_with_parent()
        return
    kills = MemoryKills(worker)
    status = _wait(who, worker, parent, agent, files, kills)
    if agent and files.is_ending():
        os._exit(0)
    reason = _describe(rank, host, status, files, kills)
    if status < 0 and -status != signal.SIGABRT:
        # Over a network the peers fail at once, and their words may arrive first.
        with suppress(OSError):
            (folder / FIRST_CAUSE_FILE).write_text(reason)
    ending = Ending(EndReason.WORKER_DIED, reason)
    files.give_up(ending)
    with suppress(OSError):
        os.write(1, ending.as_line())
    while agent and agent.is_alive() and not files.is_ending():
        if signal.sigtimedwait({signal.SIGTERM}, 0.05):
            break
    os._exit(status if status >= 0 else 128 - status)


def report_mpi_failure(who: str, words: str, files: RankFiles) -> None:
    """For a worker that lives, but can no longer talk to the others."""
    if not files.why_given_up():
        time.sleep(_PEERS_DEATH_SECONDS)
        files.give_up(Ending(EndReason.WORKER_DIED, f"MPI has failed in {who}.\n{words}".strip()))


def _leave_launchers_group() -> None:
    if sentinel := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(sentinel, 0)[1])
        os._exit(status if status >= 0 else 128 - status)
    os.setpgid(0, 0)


def _describe(rank: int, host: str, status: int, files: RankFiles, kills: MemoryKills) -> str:
    if status >= 0:
        fate = f"exited with status {status}"
    else:
        fate = f"was killed by signal {-status} ({_signal_name(-status)})"
        if -status == signal.SIGKILL and kills.hit_the_worker():
            fate += " for exceeding the memory limit; use less data or fewer workers"
    log.warning("the worker %s", fate)
    reason = f"Rank {rank} on {host} {fate}."
    with suppress(OSError):
        if files.is_starting_mpi() and -status != signal.SIGKILL:
            said = read_end(files.stderr, 2000)[0].strip() or "MPI_Init gave no reason."
            return f"{reason}\n{mpi_start_failure(host, said)}"
        # The worker holds this file's descriptor, so its crash report is there.
        report = files.crash.read_text(errors="replace")
        users_part = re.split(r".* in (?:run_code|call_user_code)\n|Extension modules", report)[0]
        reason = f"{reason}\n{users_part[:2000]}".strip()
        if -status == signal.SIGABRT:  # Native code says why just before it aborts.
            words = files.stderr.read_text(errors="replace")
            reason += "".join(f"\n{line}" for line in words.splitlines()[-5:])
    return reason


def _wait(
    who: str,
    worker: int,
    parent: int,
    agent: ProcessId | None,
    files: RankFiles,
    kills: MemoryKills,
) -> int:
    seen_parent_at = time.monotonic()
    while True:
        received = signal.sigtimedwait(_WATCHED, 1.0)
        sender = received.si_pid if received and received.si_signo == signal.SIGTERM else None
        has_parent = os.getppid() == parent
        if sender not in (None, parent) and is_batch_job() and files.is_busy():
            files.mark_ending()  # By a scheduler, which leaves time to save.
            os.kill(worker, signal.SIGTERM)
        elif sender is not None or not (agent.is_alive() if agent else has_parent):
            return _end(worker)
        pid, status = os.waitpid(worker, os.WNOHANG)
        if pid:
            return os.waitstatus_to_exitcode(status)
        kills.look()
        if agent and (words := mpi_aborts.last_words(files.stderr)) is not None:
            report_mpi_failure(who, words, files)
        if has_parent:
            seen_parent_at = time.monotonic()
        elif time.monotonic() > seen_parent_at + _ORPHAN_SECONDS:
            files.give_up(Ending(EndReason.FAILED, "The MPI launcher has ended the workers."))


def _end(worker: int) -> int:
    """The job is being ended: the worker gets a moment to close its files.

    Returns only if it turns out that something else has killed the worker.
    """
    os.kill(worker, signal.SIGTERM)
    if not (ended := os.waitpid(worker, os.WNOHANG))[0]:
        signal.sigtimedwait({signal.SIGCHLD}, 1.0)
        ended = os.waitpid(worker, os.WNOHANG)
    if os.WIFSIGNALED(ended[1]) and os.WTERMSIG(ended[1]) not in (signal.SIGTERM, signal.SIGABRT):
        return os.waitstatus_to_exitcode(ended[1])
    os._exit(0)


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), "unnamed")
