"""Starts the baselines' processes, and gives them their turns."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from hvdnb.system.processes import spawn
from hvdnb.toolchain import find_mpi
from hvdnb.toolchain.mpi.guard import guard_settings

_SCRIPT = Path(__file__).with_name("baseline.py")


class Baseline:
    """`kind` is horovod, mirrored, one (process), alone (no communication) or tuned (alone).

    `one` and `tuned` have hvdnb's settings. Only Horovod runs on `hosts`, if there are any.
    """

    def __init__(
        self,
        kind: str,
        cores: Sequence[Sequence[int]],
        cleanup: ExitStack,
        hosts: str | None = None,
        ssh_args: str | None = None,
    ) -> None:
        self._kind = kind
        self._log = cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._ranks: list[int] = []
        command = [sys.executable, str(_SCRIPT), kind, str(len(cores))]
        if kind == "horovod":
            launches = [_mpi_launch(len(cores), command, hosts, ssh_args)]
        elif kind == "one":
            launches = [(command, {})]
        else:
            cluster = {"worker": [f"127.0.0.1:{_free_port()}" for _ in cores]}
            launches = [
                (
                    ["taskset", "-c", ",".join(map(str, cpus)), *command],
                    {"TF_CONFIG": json.dumps({"cluster": cluster, "task": _task(rank)})},
                )
                for rank, cpus in enumerate(cores)
            ]
        # The guard only keeps MPI's and gRPC's ports off the network. The test bed has none.
        common = os.environ | ({} if hosts else guard_settings()) | {"CUDA_VISIBLE_DEVICES": ""}
        if kind in ("one", "tuned"):
            common["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
        pipes = {"stdin": subprocess.PIPE, "stderr": self._log, "text": True}
        self._processes = [spawn(words, env=common | more, **pipes) for words, more in launches]
        for process in self._processes:
            cleanup.enter_context(process)
            # An empty order ends it. mpiexec does not always pass on the end of its input.
            cleanup.callback(process.communicate, "\n")
        cleanup.callback(self._set_running, True)

    def turn(self, task: str, model: str, at_slowest: bool = False) -> float:
        """`at_slowest` counts independent processes as if each waited for the slowest."""
        self._set_running(True)
        for process in self._processes:
            print(task, model, file=process.stdin, flush=True)
        answers = [process.stdout.readline().split() for process in self._processes]
        if not all(answers):
            self._log.seek(0)
            sys.exit(f"The baseline {self._kind} has failed:\n{self._log.read()[-3000:]}")
        self._ranks = list(map(int, answers[0][1:])) if self._kind == "horovod" else []
        self._set_running(False)
        rates = [float(answer[0]) for answer in answers]
        if self._kind not in ("alone", "tuned"):
            return rates[0]
        return min(rates) * len(rates) if at_slowest else sum(rates)

    def _set_running(self, is_running: bool) -> None:
        """Idle, stock Horovod would spin on the others' cores. The test hosts share process ids."""
        with suppress(psutil.Error):
            for rank in map(psutil.Process, self._ranks):
                rank.resume() if is_running else rank.suspend()


def _mpi_launch(
    ranks: int, command: list[str], hosts: str | None, ssh_args: str | None
) -> tuple[list[str], dict[str, str]]:
    mpi = find_mpi()
    if not hosts:
        return [mpi.mpiexec, "-n", str(ranks), *command], mpi.environment
    # The hosts' sshd has given each a core.
    words = [mpi.mpiexec, "--host", hosts, "--bind-to", "none"]
    words += ["--prtemca", "plm_ssh_args", ssh_args or "", "--prtemca", "prte_if_include", "eth0"]
    words += ["--mca", "btl_tcp_if_include", "eth0"]
    passed = [*mpi.environment, *(name for name in ("PYTHONPATH",) if name in os.environ)]
    return [*words, *(word for name in passed for word in ("-x", name)), *command], mpi.environment


def _task(rank: int) -> dict[str, object]:
    return {"type": "worker", "index": rank}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
