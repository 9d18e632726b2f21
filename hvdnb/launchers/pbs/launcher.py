"""Starts the agents with `pbsdsh`, in a new PBS job or in the surrounding one."""

import os
import shlex
from collections import Counter
from pathlib import Path

from hvdnb.agent.ticket import NAME_VARIABLE, Ticket
from hvdnb.config.hosts import Host
from hvdnb.config.spec import ClusterSpec
from hvdnb.config.values import read_text
from hvdnb.errors import ClusterError
from hvdnb.launchers import variables
from hvdnb.launchers.base import Launcher
from hvdnb.launchers.pbs import commands, request
from hvdnb.launchers.pbs.options import NEW_JOB_OPTIONS
from hvdnb.launchers.scheduler import JobStatus, SchedulerLauncher
from hvdnb.placement.layout import hosts_needed
from hvdnb.placement.topology import Topology
from hvdnb.system.children import Child
from hvdnb.system.files import write_privately

# A task has no input of its own, and prints to the job's output. The two variables would make
# mpiexec launch through PBS.
_TASK = (
    'exec >>"$1" 2>&1 <"$2" || exit; unset PBS_ENVIRONMENT PBS_NODEFILE; '
    f'export {NAME_VARIABLE}="$3"; shift 3; exec "$@"'
)
# Set by PBS for each host.
_JOB_VARIABLES = ("NCPUS", "OMP_NUM_THREADS")


class _PbsLauncher(SchedulerLauncher):
    scheduler, cancel_command = "PBS", "qdel"

    def __init__(self, spec: ClusterSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        # Other users may be able to read a job's variables and arguments.
        self._ticket_file = folder / "pbs.ticket"
        self._cpus: Counter[str] = Counter()

    def environment(self) -> dict[str, str]:
        return {
            name: value
            for name, value in variables.for_other_hosts().items()
            if name not in _JOB_VARIABLES and not self._is_set_by_modules(name)
        }

    def usable(self, host: str, topology: Topology) -> Topology:
        """Without its cgroups hook, PBS does not confine a job to its CPUs."""
        cpus = self._cpus[host]
        return topology.limited_to(cpus) if cpus else topology

    def last_output(self, host: str) -> str:
        return super().last_output(host) or f"Under PBS, the nodes have to see {self._folder}."

    def stop(self) -> None:
        self._ticket_file.unlink(missing_ok=True)
        super().stop()

    def _read_status(self) -> JobStatus | None:
        if (found := commands.attributes(self._job)) is None:
            return None
        self._cpus = commands.cpus_by_host(found) or self._cpus
        return commands.read_status(self._job, found)

    def _cancel(self) -> None:
        commands.cancel(self._job)

    def _pbsdsh(self, line: str, host: str) -> str:
        """For the host on that line of the node file. Both arguments are words of a shell."""
        task = ["/bin/bash", "-c", _TASK, "hvdnb", str(self._log_file), str(self._ticket_file)]
        agent = ["env", *variables.needed_to_start(), *self._agent_command()]
        return f"pbsdsh -n {line} -- {shlex.join(task)} {host} {shlex.join(agent)}"


class JobLauncher(_PbsLauncher):
    """Uses the hosts of the surrounding job."""

    def __init__(self, spec: ClusterSpec, folder: Path, lines: list[str]) -> None:
        super().__init__(spec, folder)
        self._lines = lines
        hosts = [Host(host, tasks=count) for host, count in Counter(lines).items()]
        self.hosts = hosts_needed(hosts[: spec.nodes], spec)
        self._calls: dict[str, Child] = {}

    def describe(self) -> str:
        return "\n".join(f"{self._command(host)} &" for host in self.hosts)

    def start(self, ticket: Ticket) -> None:
        write_privately(self._ticket_file, ticket.encode() + "\n")
        self._follow(os.environ["PBS_JOBID"])
        self._read_status()  # The hosts' CPUs have to be known before the agents answer.
        for host in self.hosts:
            self._calls[host.name] = Child(["/bin/sh", "-c", f"exec {self._command(host)}"])

    def check(self, absent: list[str]) -> None:
        self._has_all_hosts = not absent
        for host, call in self._calls.items():
            has_ended = call.process.poll() is not None
            call.read()
            # pbsdsh exits with 0 whatever its task did.
            if has_ended and host in absent:
                lines = [f"pbsdsh has ended on {host}:", call.words, self.last_output(host)]
                raise ClusterError("\n".join(filter(None, lines)))

    def _command(self, host: Host) -> str:
        return self._pbsdsh(str(self._lines.index(host.name)), shlex.quote(host.name))


class BatchLauncher(_PbsLauncher):
    """Submits a new job with `qsub`."""

    keeps_hosts = True

    @classmethod
    def in_surrounding_job(cls, spec: ClusterSpec, folder: Path) -> Launcher | None:
        node_file = Path(os.environ.get("PBS_NODEFILE", ""))
        if not ("PBS_JOBID" in os.environ and node_file.is_file()) or spec.given(*NEW_JOB_OPTIONS):
            return None
        lines = [commands.short_name(host) for host in read_text(node_file).split()]
        hosts = len(set(lines))
        is_wanted = hosts > 1 or spec.given("launcher", "nodes", "module")
        if is_wanted and (spec.nodes or 1) <= hosts:
            return JobLauncher(spec, folder, lines)
        return None

    def assumed_hosts(self) -> list[Host]:
        chunks = request.chunks(self._spec)
        count = chunks.number if chunks.are_scattered else 1
        return hosts_needed([Host(f"node-{n}") for n in range(1, count + 1)], self._spec)

    def usable(self, host: str, topology: Topology) -> Topology:
        if self._job:
            return super().usable(host, topology)
        chunks = request.chunks(self._spec)  # A dry run.
        workers = chunks.workers if chunks.are_scattered else chunks.workers * chunks.number
        return topology.limited_to(workers * (self._spec.threads or 1))

    def assumed_gpus(self) -> int:
        return self._spec.ngpus or 0

    def describe(self) -> str:
        return f"{shlex.join(self._command())} <<'SCRIPT'\n{self._script()}SCRIPT"

    def start(self, ticket: Ticket) -> None:
        write_privately(self._ticket_file, ticket.encode() + "\n")
        self._follow(commands.submit(self._command(), self._script()))

    def _command(self) -> list[str]:
        return ["qsub", *self._spec.qsub_args]

    def _script(self) -> str:
        start_agent = self._pbsdsh("$line", '"$host"')
        lines = [
            "#!/bin/bash",
            *(f"#PBS {directive}" for directive in request.directives(self._spec)),
            f"exec >>{shlex.quote(str(self._log_file))} 2>&1 || exit",
            "# One agent on each host, although the node file may name a host several times.",
            "line=0; declare -A seen",
            "while read -r name; do",
            "  host=${name%%.*}",
            '  if [ -z "${seen[$host]}" ]; then',
            f"    {start_agent} &",
            "  fi",
            "  seen[$host]=1; line=$((line + 1))",
            'done <"$PBS_NODEFILE"',
            "wait",
        ]
        return "\n".join(lines) + "\n"
