"""Runs the long commands of a setup: logged, and never outliving the process that asked."""

import os
import shlex
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_LOGS_KEPT = 20

# A killed kernel runs no clean-up. So a watcher in the command's process group waits for the
# end of a pipe that only this process writes to, and then ends the group.
_WATCHED = """
exec 3<&0 </dev/null
(trap '' TERM; read -r _ <&3; kill -TERM 0; sleep 3; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-
"""


@dataclass(frozen=True)
class CommandResult:
    """How a command of the setup has ended."""

    succeeded: bool
    last_lines: list[str]

    def complaint(self) -> str:
        """The few lines most likely to say what went wrong, indented."""
        lines = [line for line in self.last_lines if line.strip(" -")]
        errors = [line for line in lines if "error:" in line.lower() or "CMake Error" in line]
        return "\n".join(f"    {line[:300]}" for line in list(dict.fromkeys(errors or lines))[-4:])


class Log:
    """One file that tells the whole story of one setup."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for old in sorted(folder.glob("setup-*.log"))[:-_LOGS_KEPT]:
            old.unlink(missing_ok=True)
        self.path = folder / f"setup-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
        self.path.touch()

    def write(self, line: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            print(line, file=file)

    def run(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        on_line: Callable[[str], None] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        self.write(f"$ {shlex.join(command)}")
        last_lines: deque[str] = deque(maxlen=500)
        with subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "hvdnb", *command],
            env=environment,
            cwd=self.path.parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        ) as process:
            assert process.stdout is not None

            def give_up() -> None:
                last_lines.append(f"error: no result after {timeout:.0f} s")
                _end_group(process)

            timer = threading.Timer(timeout or 0, give_up)
            try:
                if timeout is not None:
                    timer.start()
                for line in map(str.rstrip, process.stdout):
                    last_lines.append(line)
                    self.write(line)
                    if on_line:
                        on_line(line)
                process.wait()
            finally:
                timer.cancel()
                _end_group(process)
        self.write(f"exit status {process.returncode}")
        return CommandResult(process.returncode == 0, list(last_lines))


def _end_group(process: subprocess.Popen[str]) -> None:
    # SIGTERM first: mpiexec's ranks are in other groups, and it has to pass the signal on.
    with suppress(ProcessLookupError):
        try:
            os.killpg(process.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
