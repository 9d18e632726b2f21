"""Starts the agents as one step of a Slurm job: the surrounding job, or a new one."""

import os
import shlex
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hvdnb.agent.ticket import TICKET_VARIABLE, Ticket
from hvdnb.config.hosts import Host, expand_counts, expand_nodes
from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import ClusterError, UsageError
from hvdnb.launchers.base import Launcher
from hvdnb.launchers.scheduler import ENDING_SECONDS, JobStatus, SchedulerLauncher
from hvdnb.launchers.slurm import commands, request, steps
from hvdnb.launchers.slurm.commands import JobId
from hvdnb.launchers.slurm.options import NEW_JOB_OPTIONS
from hvdnb.launchers.ssh.launcher import SshLauncher
from hvdnb.placement.gpus import MASKS
from hvdnb.placement.layout import hosts_needed
from hvdnb.system.children import Child
from hvdnb.system.processes import python_command

# Slurm's commands read many of an enclosing job's variables as options. These are the site's.
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_OPTION_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SCANCEL_")
# Slurm sets them only for a job's script, from which the workers have to inherit them.
_ARRAY_PREFIX = "SLURM_ARRAY_"
# With these sbatch would not return, or would start the workers several times.
_UNFIT_DEFAULTS = ("SBATCH_WAIT", "SBATCH_ARRAY_INX")
_STEPS_BY_NODE = "hvdnb.launchers.slurm.steps"
_GPU_COUNTS = ("SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET")


def _outside_any_job() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _is_passed_on(name)}


def _is_passed_on(variable: str) -> bool:
    if variable in _SITE_VARIABLES or variable.startswith(_ARRAY_PREFIX):
        return True
    return not (variable.startswith(_OPTION_PREFIXES) or variable in (*MASKS, *_UNFIT_DEFAULTS))


@dataclass(frozen=True)
class SurroundingJob:
    """The Slurm job that this process runs in."""

    job: JobId
    hosts: list[Host]

    @classmethod
    def around(cls, environment: Mapping[str, str]) -> "SurroundingJob | None":
        if not (environment.get("SLURM_JOB_ID") and environment.get("SLURM_JOB_NODELIST")):
            return None
        nodes = expand_nodes(environment["SLURM_JOB_NODELIST"])
        hosts = [Host(node) for node in nodes]
        # Unless tasks were asked for, Slurm counts one for each CPU. A step has counts of its own.
        if environment.keys() >= {"SLURM_NTASKS", "SLURM_TASKS_PER_NODE"}:
            tasks = expand_counts(environment["SLURM_TASKS_PER_NODE"])
            if len(tasks) == len(nodes):
                hosts = [Host(node, tasks=count) for node, count in zip(nodes, tasks, strict=True)]
        # That variable would have Slurm's commands look on other clusters.
        cluster = (
            environment.get("SLURM_CLUSTER_NAME", "") if "SLURM_CLUSTERS" in environment else ""
        )
        return cls(JobId(environment["SLURM_JOB_ID"], cluster), hosts)

    @property
    def is_this_host_alone(self) -> bool:
        own = (os.environ.get("SLURMD_NODENAME"), socket.gethostname().partition(".")[0])
        return len(self.hosts) == 1 and self.hosts[0].name in own

    def serves(self, spec: ClusterSpec) -> bool:
        """Asking for more nodes than it has, or for anything else, takes a new job."""
        asks = spec.given(*NEW_JOB_OPTIONS, "sbatch_args")
        return not asks and (spec.nodes or 1) <= len(self.hosts)


class _SlurmLauncher(SchedulerLauncher):
    scheduler, cancel_command = "Slurm", "scancel"

    def _follow_job(self, job: JobId) -> None:
        self._id = job
        self.cancel_command = shlex.join(["scancel", *job.cluster_option])
        self._follow(job.number)

    def _read_status(self) -> JobStatus | None:
        return commands.status(self._id, _outside_any_job())

    def _cancel(self) -> None:
        commands.cancel(self._id, _outside_any_job())


class StepLauncher(_SlurmLauncher):
    """Runs `srun` in the surrounding job."""

    def __init__(self, spec: ClusterSpec, folder: Path, allocation: SurroundingJob) -> None:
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
        self._follow_job(self._allocation.job)

    def check(self, absent: list[str]) -> None:
        self._has_all_hosts = not absent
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
            self._srun.wait(ENDING_SECONDS)

    def _command(self) -> list[str]:
        job, nodes = self._allocation.job, [host.name for host in self.hosts]
        if os.environ.keys() & _GPU_COUNTS or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", ""):
            return python_command(_STEPS_BY_NODE, *job, ",".join(nodes), *self._agent_command())
        return steps.srun_command(job, nodes, self._agent_command())


class BatchLauncher(_SlurmLauncher):
    """Submits a new job with `sbatch`."""

    keeps_hosts = True

    @classmethod
    def in_surrounding_job(cls, spec: ClusterSpec, folder: Path) -> Launcher | None:
        job = SurroundingJob.around(os.environ)
        if not (job and job.serves(spec)):
            return None
        if spec.launcher or spec.module or not job.is_this_host_alone:
            return StepLauncher(spec, folder, job)
        return SshLauncher(spec, folder)

    def rehearse(self) -> None:
        self._rehearse([])

    def assumed_hosts(self) -> list[Host]:
        count = request.node_count(self._spec) or 1
        return hosts_needed([Host(f"node-{n}") for n in range(1, count + 1)], self._spec)

    def assumed_gpus(self) -> int:
        return self._spec.gres_gpus

    def describe(self) -> str:
        command = self._command(request.wishes(self._spec)[:1])
        return f"{shlex.join(command)} <<'SCRIPT'\n{self._script()}SCRIPT"

    def start(self, ticket: Ticket) -> None:
        self._exported = _outside_any_job()
        environment = self._exported | {TICKET_VARIABLE: ticket.encode()}
        command = self._command(self._granted_wish())
        self._follow_job(commands.submit(command, self._script(), environment))

    def environment(self) -> dict[str, str | None]:
        """For a restart: what the notebook has changed since the job was submitted."""
        now = _outside_any_job()
        return {
            name: now.get(name)
            for name in now.keys() | self._exported.keys()
            if now.get(name) != self._exported.get(name) and not self._is_set_by_modules(name)
        }

    def _granted_wish(self) -> list[str]:
        for wish in request.wishes(self._spec):
            with suppress(ClusterError):
                cpus = self._rehearse([wish])
                # A site's own default for each GPU may be larger.
                is_no_gain = wish.startswith("--cpus") and 0 < cpus <= self._rehearse([])
                return [] if is_no_gain else [wish]
        return []

    def _rehearse(self, wish: list[str]) -> int:
        return commands.rehearse(self._command(wish), self._script(), _outside_any_job())

    def _command(self, wish: list[str]) -> list[str]:
        """Unlike `#SBATCH` lines, arguments win over the user's SBATCH_* variables."""
        spec = self._spec
        if not spec.sbatch_flags.get("array", "0").isdecimal():
            raise UsageError(
                "One set of workers cannot run as a job array. For a sweep, use "
                "`hvdnb export --to sbatch --sbatch-args=--array=0-9`."
            )
        ours = [*request.arguments(spec, spec.name or "hvdnb"), *wish]
        # A job whose output file cannot be made fails without a word.
        ours += ["--output=/dev/null", "--no-requeue"]
        # Whatever SBATCH_EXPORT says, the job needs the ticket.
        return ["sbatch", "--parsable", *ours, *spec.sbatch_args, "--export=ALL"]

    def _script(self) -> str:
        folder, log = shlex.quote(str(self._folder)), shlex.quote(str(self._log_file))
        agent = shlex.join(self._agent_command())
        by_node = shlex.join(
            self._with_modules(python_command(_STEPS_BY_NODE, python=self._python))
        )
        counts = "".join(f"${name}" for name in _GPU_COUNTS)
        kept = "|".join(["SLURM_JOB_ID", f"{_ARRAY_PREFIX}*", *_SITE_VARIABLES])
        lines = [
            "#!/bin/bash",
            f"if [ -w {folder} ]; then exec >>{log} 2>&1; fi",
            f'nodes=$SLURM_JOB_NUM_NODES gpus="{counts}"',
            "# srun would take the job's task counts and sizes for its own options.",
            f"for name in ${{!SLURM_@}}; do case $name in {kept}) ;; *) unset $name ;; esac; done",
            f"""if [ -n "$gpus" ]; then exec {by_node} $SLURM_JOB_ID '' '' {agent}; fi""",
            f"exec srun --nodes=$nodes --ntasks=$nodes {shlex.join(steps.OPTIONS)} {agent}",
        ]
        return "\n".join(lines) + "\n"
