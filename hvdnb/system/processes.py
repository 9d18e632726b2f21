"""Telling processes apart, and tying their lives together, on Linux."""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class ProcessId(NamedTuple):
    """A process id with the boot and clock tick of its start, so a reused id is not mistaken."""

    pid: int
    birth: str

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(pid, _birth(pid))

    def is_alive(self) -> bool:
        return bool(self.birth) and _birth(self.pid) == self.birth

    def signal(self, number: int) -> None:
        if self.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _birth(pid: int) -> str:
    try:
        state, *rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return ""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return "" if state == b"Z" else f"{boot}/{int(rest[18])}"


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def python_command(module: str, *arguments: object, python: str | None = None) -> list[str]:
    # -P keeps a file such as random.py beside the notebook from replacing a library.
    return [python or sys.executable, "-P", "-m", module, *map(str, arguments)]


def spawn(command: list[str], output: int = subprocess.PIPE, **options: Any) -> subprocess.Popen:
    """Starts a child that dies with the calling thread."""
    options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT} | options
    return subprocess.Popen(command, preexec_fn=die_with_parent, **options)


def kill_descendants() -> None:
    import psutil

    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


def adopt_orphans() -> None:
    """Keeps every descendant in this process's tree, also after its own parent has ended."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
