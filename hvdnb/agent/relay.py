"""Stands in for ssh under mpiexec, and hands each request for a remote daemon to that host's agent.

So the hosts need no ssh between them, and the ranks inherit their agent's environment, working
folder and cpuset, whichever way the agent was started.
"""

import os
import pwd
import re
import shlex
import shutil
from itertools import dropwhile
from pathlib import Path

from hvdnb.config.batch_mode import is_batch_job

RELAY = "hvdnb-relay"
# A request may be too long to cross a pipe in one piece, so only its name does. mpiexec takes
# the end of this script for the end of the daemon.
_SCRIPT = """#!/bin/sh
{trap}
cd {folder} && printf '%s\\0' "$@" >request.$$ && echo request.$$ >requests && exec sleep 2000000000
"""


class Relay:
    """The script that mpiexec takes for ssh, and the pipe on which it reports each call."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "relay"
        self.folder.mkdir()
        trap = "trap '' TERM" if is_batch_job() else ""  # MPI has to outlast Slurm's signal.
        script = _SCRIPT.format(trap=trap, folder=shlex.quote(str(self.folder)))
        (self.folder / RELAY).write_text(script)
        (self.folder / RELAY).chmod(0o700)
        os.mkfifo(self.folder / "requests")
        self.descriptor = os.open(self.folder / "requests", os.O_RDWR)

    def requests(self) -> list[tuple[str, str]]:
        """Pairs of host and shell command."""
        requests = []
        for name in os.read(self.descriptor, 1024**2).decode().split():
            words = os.fsdecode((self.folder / name).read_bytes()).split("\0")[:-1]
            host, *command = dropwhile(lambda word: word.startswith("-"), words)
            requests.append((host, " ".join(command)))
        return requests


def daemon_command(text: str, mpiexec: str) -> list[str]:
    """Open MPI writes the text for the user's login shell."""
    # It writes its own folder bare, and Hydra between double quotes.
    prefix = str(Path(mpiexec).resolve().parent.parent)
    paths = f'(?<!\\S)"({re.escape(prefix)}/[\\w./-]*)"|{re.escape(prefix)}'
    text = re.sub(paths, lambda path: shlex.quote(path[1] or path[0]), text)
    try:
        shell = pwd.getpwuid(os.getuid()).pw_shell
    except KeyError:
        shell = ""
    if shell.endswith("csh"):
        return [shell, "-fc", text]
    # Unlike dash, bash leaves the daemon's SIGTERM blocked.
    return [(is_batch_job() and shutil.which("bash")) or "/bin/sh", "-c", text]
