"""A child process whose output is logged as it comes, and whose last lines are kept."""

import os
import select
import subprocess
from contextlib import suppress
from typing import Any

from hvdnb.system.processes import spawn


class Child:
    """Its output comes through a pipe, which `read` empties."""

    def __init__(self, command: list[str], **options: Any) -> None:
        self.process = spawn(command, **options)
        assert self.process.stdout
        self.descriptor = self.process.stdout.fileno()
        self.is_open = True
        self._tail = b""

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    @property
    def words(self) -> str:
        return self.tail.strip()[-2000:]

    def read(self) -> str:
        """What it has written since the last call. Does not wait."""
        output = b""
        while self.is_open and len(output) < 1024**2:
            if not select.select([self.descriptor], [], [], 0)[0]:
                break
            piece = os.read(self.descriptor, 65536)
            output, self.is_open = output + piece, bool(piece)
        if output:
            self._tail = self._tail[-8192:] + output
        return output.decode(errors="replace")

    def terminate_group(self, number: int) -> None:
        """For a child that was started with process_group=0."""
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._tail += self.process.communicate(timeout=seconds)[0]
            self.is_open = False
