"""Starts the agents as one step of a Slurm job: the surrounding job, or a new one."""

import math
import os
import re
import shlex
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hvdnb.agent.ticket import TICKET_VARIABLE, Ticket
from hvdnb.config.hosts import Host, expand_counts, expand_nodes
from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import ClusterError, UsageError
from hvdnb.launchers.base import JobNews, Launcher
from hvdnb.launchers.slurm import commands
from hvdnb.launchers.slurm.commands import JobStatus
from hvdnb.placement.gpus import MASKS
from hvdnb.placement.layout import hosts_needed
from hvdnb.protocol.endings import Ending
from hvdnb.system.children import Child
from hvdnb.system.logs import log

# Slurm's commands read many of an enclosing job's variables as options. These are the site's.
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_OPTION_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SCANCEL_")
# One task takes all that the job has on its node, also beside a step that is running.
_STEP = ["--ntasks-per-node=1", "--whole", "--overlap", "--mpi=none", "--export=ALL"]
_LONGEST_POLL_SECONDS = {"PENDING": 10.0, "RUNNING": 30.0}
_ENDING_SECONDS = 8.0


def _outside_any_job() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name in _SITE_VARIABLES or not (name.startswith(_OPTION_PREFIXES) or name in MASKS)
    }


@dataclass(frozen=True)
class Allocation:
    """The Slurm job that this process runs in."""

    job: str
    hosts: list[Host]

    @classmethod
    def around(cls, environment: Mapping[str, str]) -> "Allocation | None":
        if not (environment.get("SLURM_JOB_ID") and environment.get("SLURM_JOB_NODELIST")):
            return None
        nodes = expand_nodes(environment["SLURM_JOB_NODELIST"])
        hosts = [Host(node) for node in nodes]
        # Unless tasks were asked for, Slurm counts one for each CPU. A step has counts of its own.
        if environment.keys() >= {"SLURM_NTASKS", "SLURM_TASKS_PER_NODE"}:
            tasks = expand_counts(environment["SLURM_TASKS_PER_NODE"])
            if len(tasks) == len(nodes):
                hosts = [Host(node, tasks=count) for node, count in zip(nodes, tasks, strict=True)]
        return cls(environment["SLURM_JOB_ID"], hosts)

    @property
    def is_this_host_alone(self) -> bool:
        own = (os.environ.get("SLURMD_NODENAME"), socket.gethostname().partition(".")[0])
        return len(self.hosts) == 1 and self.hosts[0].name in own

    def serves(self, spec: ClusterSpec) -> bool:
        """Asking for more nodes than it has, or for anything else, takes a new job."""
        asks = spec.given("partition", "time", "account", "constraint", "gres", "sbatch_args")
        return not asks and (spec.nodes or 1) <= len(self.hosts)


class _SlurmLauncher(Launcher):
    _job = ""
    _status: JobStatus | None = None

    def explain_end(self, ending: Ending) -> Ending:
        status = self._settled_status()
        return (status and status.ending(self._job)) or ending

    def _agent_command(self) -> list[str]:
        command = super()._agent_command()
        if not self._spec.module:
            return command
        # `module` is a shell function, which a job has only if its submitter exported it.
        load = shlex.join(["module", "load", *self._spec.module])
        script = f'type module >/dev/null 2>&1 || . /etc/profile; {load} && exec "$@"'
        return ["bash", "-c", script, "hvdnb", *command]

    def _follow(self, job: str) -> None:
        """On a thread, since squeue can be slow; ever more rarely, since all users share it."""

        def poll() -> None:
            pause = 0.25
            while True:
                if status := commands.status(job, _outside_any_job()):
                    self._learn(status)
                longest = _LONGEST_POLL_SECONDS["RUNNING" if self.hosts else "PENDING"]
                self._poll_now.wait(pause := min(1.3 * pause, longest))
                self._poll_now.clear()

        self._job, self._poll_now = job, threading.Event()
        self.news = JobNews(f"Slurm job {job}")
        log.info("following Slurm job %s", job)
        threading.Thread(target=poll, daemon=True).start()

    def _learn(self, status: JobStatus) -> None:
        if status.state in commands.WAITING and not self.hosts:
            reason = "" if status.reason == "None" else f" ({status.reason})"
            waits = f"Slurm job {self._job} is {status.state}{reason}"
            if status.asks_too_much:
                waits += ". It asks for more than is allowed: interrupt, and ask for less."
            self.news = JobNews(self.news.job, waits)
        elif status.state == "RUNNING":
            left = status.seconds_left
            ends_at = None if left is None else round(time.time()) + left
            self.news = JobNews(self.news.job, ends_at=ends_at)
        self._status = status

    def _settled_status(self) -> JobStatus | None:
        """Slurm says why a job ended only when its processes have gone."""
        status, give_up_at = None, time.monotonic() + _ENDING_SECONDS
        while self._job and time.monotonic() < give_up_at:
            status = commands.status(self._job, _outside_any_job())
            if not status or status.state != "COMPLETING":
                break
            time.sleep(0.3)
        return status


class StepLauncher(_SlurmLauncher):
    """Runs `srun` in the surrounding job."""

    def __init__(self, spec: ClusterSpec, folder: Path, allocation: Allocation) -> None:
        super().__init__(spec, folder)
        self._allocation = allocation
        self.hosts = hosts_needed(allocation.hosts[: spec.nodes], spec)

    def describe(self) -> str:
        return f"{shlex.join(self._command())} &"

    def start(self, ticket: Ticket) -> None:
        environment = _outside_any_job() | {TICKET_VARIABLE: ticket.encode()}
        try:
            self._srun = Child(self._command(), env=environment)
        except OSError as error:
            raise ClusterError(
                f"srun cannot be run ({error.strerror}). Use --launcher local."
            ) from None
        self._follow(self._allocation.job)

    def check(self, absent: list[str]) -> None:
        status = self._srun.process.poll()
        with suppress(OSError):
            os.write(1, self._srun.read().encode(errors="replace"))
        if status is not None and absent:
            raise ClusterError(f"srun exited with status {status}:\n{self._srun.words}")

    def last_output(self, host: str) -> str:
        return self._srun.words

    def stop(self) -> None:
        if self._job:  # Killed outright, srun would leave its step to time out.
            self._srun.process.terminate()
            self._srun.wait(_ENDING_SECONDS)

    def _command(self) -> list[str]:
        count, nodes = len(self.hosts), ",".join(host.name for host in self.hosts)
        place = [f"--jobid={self._allocation.job}", f"--nodelist={nodes}", f"--nodes={count}"]
        return ["srun", *place, f"--ntasks={count}", *_STEP, *self._agent_command()]


class BatchLauncher(_SlurmLauncher):
    """Submits a new job with `sbatch`."""

    def rehearse(self) -> None:
        commands.rehearse(self._command(), self._script(), _outside_any_job())

    def assumed_hosts(self) -> list[Host]:
        spec = self._spec
        if spec.gpus and not spec.given("gres", "constraint", "sbatch_args"):
            raise UsageError(
                "--gpus chooses among the GPUs that a job has. Ask for them with --gres gpu:N."
            )
        nodes = [Host(f"node-{number}") for number in range(1, (self._nodes() or 1) + 1)]
        return hosts_needed(nodes, self._spec)

    def describe(self) -> str:
        return f"{shlex.join(self._command())} <<'SCRIPT'\n{self._script()}SCRIPT"

    def start(self, ticket: Ticket) -> None:
        environment = _outside_any_job() | {TICKET_VARIABLE: ticket.encode()}
        self._follow(commands.submit(self._command(), self._script(), environment))

    def check(self, absent: list[str]) -> None:
        status = self._status
        if (absent or not self.hosts) and status and status.is_over:
            words = self.last_output("")
            raise ClusterError(f"Slurm job {self._job} ended as {status.state}.\n{words}".strip())
        if not self.hosts and status and status.state == "RUNNING":
            self.hosts = hosts_needed([Host(n) for n in expand_nodes(status.nodes)], self._spec)

    def hurry(self) -> None:
        self._poll_now.set()

    def last_output(self, host: str) -> str:
        with suppress(OSError):
            return (self._folder / "slurm.log").read_text(errors="replace").strip()[-2000:]
        return ""

    def stop(self) -> None:
        if self._job:
            try:
                commands.cancel(self._job, _outside_any_job())
            except ClusterError as error:
                print(error)
            self._settled_status()

    def _nodes(self) -> int | None:
        spec = self._spec
        per_node = spec.per_node or gres_gpus(spec)
        if spec.nodes or not spec.workers:
            return spec.nodes
        return math.ceil(spec.workers / per_node) if per_node else None

    def _command(self) -> list[str]:
        # Whatever SBATCH_EXPORT says, the job needs the ticket.
        return ["sbatch", "--parsable", *self._spec.sbatch_args, "--export=ALL"]

    def _script(self) -> str:
        spec = self._spec
        tasks_per_node = None if spec.workers else spec.per_node or gres_gpus(spec)
        options = {
            "job-name": spec.name or "hvdnb",
            "nodes": self._nodes(),
            "ntasks": spec.workers,
            "ntasks-per-node": spec.per_node or tasks_per_node,
            "cpus-per-task": spec.threads,
            **{
                name: getattr(spec, name)
                for name in ("partition", "time", "account", "constraint", "gres")
            },
            # A job whose output file cannot be made fails without a word.
            "output": "/dev/null",
        }
        directives = [
            f"--{name}={shlex.quote(str(value))}" for name, value in options.items() if value
        ]
        directives.append("--no-requeue")
        if not spec.workers and not tasks_per_node:
            directives.append("--exclusive")
        folder, log = (
            shlex.quote(str(path)) for path in (self._folder, self._folder / "slurm.log")
        )
        step = shlex.join([*_STEP, *self._agent_command()])
        kept = "|".join(["SLURM_JOB_ID", *_SITE_VARIABLES])
        lines = [
            "#!/bin/bash",
            *(f"#SBATCH {directive}" for directive in directives),
            f"if [ -w {folder} ]; then exec >>{log} 2>&1; fi",
            "nodes=$SLURM_JOB_NUM_NODES",
            "# srun would take the job's task counts and sizes for its own options.",
            f"for name in ${{!SLURM_@}}; do case $name in {kept}) ;; *) unset $name ;; esac; done",
            f"exec srun --nodes=$nodes --ntasks=$nodes {step}",
        ]
        return "\n".join(lines) + "\n"


def gres_gpus(spec: ClusterSpec) -> int:
    """How many GPUs --gres asks for on each node."""
    requests = re.findall(
        r"(?:^|,)(?:gres[:/])?gpu(?::[^:,]*?[^\d:,][^:,]*)?(?::(\d+))?(?=,|$)", spec.gres or ""
    )
    return sum(int(count or 1) for count in requests)
