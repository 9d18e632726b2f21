"""A small parent for each worker that says how it died, in the same words under any MPI."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

from hvdnb.config.batch_mode import is_batch_job
from hvdnb.errors import EndReason
from hvdnb.protocol.endings import FIRST_CAUSE_FILE, Ending
from hvdnb.protocol.rank_files import RankFiles
from hvdnb.system.logs import log
from hvdnb.system.processes import die_with_parent

_WATCHED = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT}


def fork_watched_worker(rank: int, host: str, folder: Path) -> None:
    """Returns in the worker. The calling process stays behind, and exits as the worker does."""
    launcher, earlier_kills = os.getppid(), _memory_kills()
    signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    worker = os.fork()
    if worker == 0:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _WATCHED)
        die_with_parent()
        return
    status = _wait(worker, launcher, RankFiles(folder, rank))
    if status >= 0:
        fate = f"exited with status {status}"
    else:
        fate = f"was killed by signal {-status} ({_signal_name(-status)})"
        if -status == signal.SIGKILL and _memory_kills() > earlier_kills:
            fate += " for exceeding the memory limit; use less data or fewer workers"
    log.warning("the worker %s", fate)
    reason = f"Rank {rank} on {host} {fate}."
    with suppress(OSError):
        # The worker holds this file's descriptor, so its crash report is there.
        report = RankFiles(folder, rank).crash.read_text(errors="replace")
        users_part = re.split(r".* in (?:run_code|call_user_code)\n|Extension modules", report)[0]
        reason = f"{reason}\n{users_part[:2000]}".strip()
        if -status == signal.SIGABRT:  # Native code says why just before it aborts.
            words = RankFiles(folder, rank).stderr.read_text(errors="replace")
            reason += "".join(f"\n{line}" for line in words.splitlines()[-5:])
    if status < 0 and -status != signal.SIGABRT:
        # Over a network the peers abort at once, and their words may arrive first.
        with suppress(OSError):
            (folder / FIRST_CAUSE_FILE).write_text(reason)
    with suppress(OSError):
        os.write(1, Ending(EndReason.WORKER_DIED, reason).as_line())
    os._exit(status if status >= 0 else 128 - status)


def _wait(worker: int, launcher: int, files: RankFiles) -> int:
    while True:
        received = signal.sigtimedwait(_WATCHED, 1.0)
        sender = received.si_pid if received and received.si_signo == signal.SIGTERM else None
        if sender not in (None, launcher) and is_batch_job() and files.is_busy():
            files.mark_ending()  # By a scheduler, which leaves time to save.
            os.kill(worker, signal.SIGTERM)
        elif os.getppid() != launcher or sender is not None:
            return _end(worker)
        pid, status = os.waitpid(worker, os.WNOHANG)
        if pid:
            return os.waitstatus_to_exitcode(status)


def _end(worker: int) -> int:
    """The launcher ends the job: the worker gets a moment to close its files.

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


def _memory_kills() -> int:
    """How many processes the kernel has killed on this machine for lack of memory."""
    with suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
