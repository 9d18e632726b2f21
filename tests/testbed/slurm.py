"""A real Slurm on the bed's hosts: the controller on login, and two compute nodes."""

import os
import time
from contextlib import ExitStack

from testbed.hosts import NAMES, NODES

# Sockets go under /run, which each host has to itself and whose path is short enough.
_CONFIG = """\
ClusterName=testbed
SlurmctldHost=login
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
TmpFS=/run/slurm/tmp
MailProg=/bin/true

ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
# As at many sites, a task is bound to one core unless it asks otherwise.
TaskPluginParam=Cores
Prolog={prolog}
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu

SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
KillWait=15
ReturnToService=2

# The nodes are as described here, whatever the machine has.
SlurmdParameters=config_overrides
NodeName={nodes} CPUs=2 RealMemory=4000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES
PartitionName=closed Nodes=ALL State=DOWN
"""

# Slurm hands out any character device as a GPU. These two are twins of /dev/null.
_PREPARE = """
rm -rf /run/slurm /run/munge
mkdir -p /run/munge /run/slurm/state /run/slurm/spool /run/slurm/tmp
mknod /run/slurm/gpu0 c 1 3
mknod /run/slurm/gpu1 c 1 3
install -m 600 "$1" /run/munge/key
"""


class Slurm:
    def __init__(self, hosts):
        self._hosts = hosts
        self._folder = hosts.folder / "slurm"
        # While this file exists, the nodes' prolog does not end.
        self.prolog_hold = self._folder / "hold"
        self.environment = {"SLURM_CONF": str(self._folder / "slurm.conf")}

    def __enter__(self):
        self._write_files()
        with ExitStack() as stack:

            def start(name, *argv):
                daemon = self._hosts.start_daemon(name, argv[0], *argv, **self.environment)
                stack.callback(daemon.stop)
                return daemon

            for name in NAMES:
                self._start_munge(name, start)
            controller = start("login", "slurmctld", "-D")
            controller.wait_until(lambda: "UP" in self.run("scontrol", "ping", check=False))
            # It forks slurmscriptd, which is not a job's process.
            controller.adopt_children()
            for name, daemon in [(name, start(name, "slurmd", "-D")) for name in NODES]:
                daemon.wait_until(lambda name=name: self._is_idle(name))
            stack.callback(self._cancel_jobs)
            self._teardown = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._teardown.close()

    def run(self, *argv, **options):
        """The output of a command on login."""
        environment = options.pop("env", os.environ) | self.environment
        return self._hosts.run("login", *argv, env=environment, **options)

    def jobs(self):
        """The ids, as text, of the jobs that are pending, running or completing."""
        return self.run("squeue", "--noheader", "--all", "--format=%i").split()

    def expire(self, job_id):
        """Returns once a running job has hit its time limit, which Slurm checks every 30 s."""
        self.run("scontrol", "update", f"JobId={job_id}", "EndTime=now+1")
        query = ("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T")
        if not _eventually(lambda: self.run(*query).strip() != "RUNNING", 60):
            raise TimeoutError(f"job {job_id} outlived its time limit")

    def _start_munge(self, name, start):
        self._hosts.run(name, "sh", "-euc", _PREPARE, "sh", self._folder / "munge.key")
        files = ("--key-file=/run/munge/key", "--seed-file=/run/munge/seed")
        daemon = start(name, "munged", "--foreground", *files)
        daemon.wait_until(lambda: self._hosts.run(name, "munge", "--no-input", check=False))

    def _is_idle(self, name):
        state = self.run("sinfo", "--noheader", f"--nodes={name}", "-p", "main", "--format=%t")
        return state.strip() == "idle"

    def _cancel_jobs(self):
        # A job's processes would outlive slurmd.
        if jobs := self.jobs():
            self.run("scancel", *jobs, check=False)
            _eventually(lambda: not self.jobs(), 10)

    def _write_files(self):
        self._folder.mkdir(exist_ok=True)
        (self._folder / "munge.key").touch(mode=0o600)
        (self._folder / "munge.key").write_bytes(os.urandom(128))
        prolog = self._folder / "prolog"
        prolog.write_text(
            f"#!/bin/sh\nwhile [ -e '{self.prolog_hold}' ]; do /bin/sleep 0.1; done\n"
        )
        prolog.chmod(0o755)
        config = _CONFIG.format(nodes=",".join(NODES), prolog=prolog)
        (self._folder / "slurm.conf").write_text(config)
        (self._folder / "gres.conf").write_text("Name=gpu File=/run/slurm/gpu[0-1]\n")


def _eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return met
