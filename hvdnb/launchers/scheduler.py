"""What the launchers for batch schedulers have in common."""

import shlex
import subprocess
import threading
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hvdnb.config.hosts import Host
from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import ClusterError
from hvdnb.launchers.base import SCHEDULED_HOST_SECONDS, JobNews, Launcher
from hvdnb.placement.layout import hosts_needed
from hvdnb.protocol.endings import Ending
from hvdnb.system.logs import log

ENDING_SECONDS = 8.0
_COMMAND_SECONDS = 60
# All users share the scheduler. Agents that call, or hang up, tell of a job's start and end sooner.
_FIRST_POLL_SECONDS, _STARTING_POLL_SECONDS, _RUNNING_POLL_SECONDS = 2.0, 15.0, 180.0


@dataclass(frozen=True)
class JobStatus:
    """What a scheduler says of a job."""

    phase: Literal["queued", "running", "ending", "over", "other"]
    # In the scheduler's own words. For a queued job, with what it waits for.
    state: str
    hosts: list[Host] = field(default_factory=list)
    # The Unix time of its limit.
    ends_at: float | None = None
    # Set if the scheduler has ended it.
    ending: Ending | None = None
    # It counts as running while the site's own scripts still prepare its nodes.
    is_in_prolog: bool = False


def run_command(
    scheduler: str,
    command: list[str],
    environment: Mapping[str, str] | None = None,
    text: str = "",
    with_remarks: bool = False,
) -> str:
    """Returns what it prints. Raises with its complaint if it fails."""
    log.debug("running %s", command[0])
    try:
        done = subprocess.run(
            command,
            input=text,
            env=environment,
            capture_output=True,
            errors="surrogateescape",
            timeout=_COMMAND_SECONDS,
        )
    except FileNotFoundError:
        raise ClusterError(
            f"{command[0]} is not on PATH. Run the notebook on a login node of the {scheduler} "
            f"cluster, or leave out {scheduler}'s options to start the workers here."
        ) from None
    except subprocess.TimeoutExpired:
        raise ClusterError(f"{command[0]} did not answer. Is {scheduler}'s server up?") from None
    if done.returncode:
        raise ClusterError(done.stderr.strip() or f"{command[0]} exited with {done.returncode}.")
    return done.stdout + done.stderr if with_remarks else done.stdout


def load_modules(names: Sequence[str]) -> str:
    """For bash. `module` is a function, which a job has only if its submitter exported it."""
    load = shlex.join(["module", "load", *names])
    return f"type module >/dev/null 2>&1 || . /etc/profile; {load}"


class SchedulerLauncher(Launcher):
    """Follows one job of a scheduler. With `keeps_hosts` it has submitted the job, and ends it."""

    scheduler: str
    cancel_command: str

    def __init__(self, spec: ClusterSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        self._job = ""
        self._log_file = folder / f"{self.scheduler.lower()}.log"
        self._status: JobStatus | None = None
        self._poll_now = threading.Event()
        self._has_all_hosts = False

    @abstractmethod
    def _read_status(self) -> JobStatus | None:
        """None if the scheduler does not answer just now."""

    @abstractmethod
    def _cancel(self) -> None: ...

    def check(self, absent: list[str]) -> None:
        self._has_all_hosts = bool(self.hosts) and not absent
        if not (status := self._status):
            return
        if status.phase == "over" and (absent or not self.hosts):
            words = self.last_output("")
            raise ClusterError(f"{self.news.job} ended as {status.state}.\n{words}".strip())
        if status.phase == "running" and not self.hosts:
            self.hosts = hosts_needed(status.hosts, self._spec)

    def connect_seconds(self) -> float:
        return max(self._spec.connect_timeout, SCHEDULED_HOST_SECONDS)

    def is_preparing_hosts(self) -> bool:
        return bool(self._status and self._status.is_in_prolog)

    def hurry(self) -> None:
        self._poll_now.set()

    def last_output(self, host: str) -> str:
        with suppress(OSError):
            return self._log_file.read_text(errors="replace").strip()[-2000:]
        return ""

    def explain_end(self, ending: Ending) -> Ending:
        status = self._settled_status()
        return (status and status.ending) or ending

    def stop(self) -> None:
        if self._job and self.keeps_hosts:
            try:
                self._cancel()
            except ClusterError as error:
                raise ClusterError(
                    f"{self.news.job} could not be cancelled, and may still be there: {error}\n"
                    f"End it with `{self.cancel_command} {self._job}`."
                ) from None
            self._settled_status()

    def _agent_command(self) -> list[str]:
        return self._with_modules(super()._agent_command())

    def _with_modules(self, command: list[str]) -> list[str]:
        if not self._spec.module:
            return command
        script = f'{load_modules(self._spec.module)} && exec "$@"'
        return ["bash", "-c", script, "hvdnb", *command]

    def _is_set_by_modules(self, variable: str) -> bool:
        """The notebook's value would then undo what `module load` has done."""
        return bool(self._spec.module) and variable.endswith("PATH")

    def _follow(self, job: str) -> None:
        self._job = job
        self.news = JobNews(f"{self.scheduler} job {job}")
        log.info("following %s", self.news.job)
        threading.Thread(target=self._poll, daemon=True).start()

    def _poll(self) -> None:
        """On a thread, as a scheduler can be slow; ever more rarely, as all users share it."""
        pause = _FIRST_POLL_SECONDS
        while True:
            if status := self._read_status():
                self._learn(status)
            self._poll_now.wait(pause)
            self._poll_now.clear()
            longest = _RUNNING_POLL_SECONDS if self._has_all_hosts else _STARTING_POLL_SECONDS
            pause = min(1.5 * pause, longest)

    def _learn(self, status: JobStatus) -> None:
        title = self.news.job
        if status.phase == "queued" and not self.hosts:
            self.news = JobNews(title, f"{title} is {status.state}")
        elif status.phase == "running":
            self.news = JobNews(title, ends_at=status.ends_at)
        self._status = status

    def _settled_status(self) -> JobStatus | None:
        """A scheduler says why a job ended only when its processes have gone."""
        status, pause, give_up_at = None, 0.3, time.monotonic() + ENDING_SECONDS
        while self._job and time.monotonic() < give_up_at:
            status = self._read_status()
            if not status or status.phase != "ending":
                break
            time.sleep(pause)
            pause = min(2 * pause, _FIRST_POLL_SECONDS)
        return status
