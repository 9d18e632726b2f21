"""Tells whether it was the kernel that killed a worker, for lack of memory."""

import re
import signal
from contextlib import suppress
from pathlib import Path

_MOUNT = Path("/sys/fs/cgroup")


class MemoryKills:
    """The kernel only counts such kills. So the count is read where it covers the fewest other
    processes, and up to the last moment at which the worker was well."""

    def __init__(self, worker: int) -> None:
        self._process = Path(f"/proc/{worker}")
        self._counter, self._count = Path("/proc/vmstat"), 0
        self.look()

    def look(self) -> None:
        """Call often while the worker lives."""
        with suppress(OSError):
            counter = self._nearest_counter()
            count = _count_in(counter) or 0
            if not self._is_being_killed():  # Freeing its memory can take seconds.
                self._counter, self._count = counter, count

    def hit_the_worker(self) -> bool:
        """After its death by SIGKILL."""
        return (_count_in(self._counter) or 0) > self._count

    def _nearest_counter(self) -> Path:
        for line in (self._process / "cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("memory", ""):  # Versions 1 and 2 of cgroups.
                name = "memory.oom_control" if controllers else "memory.events"
                counter = _MOUNT / controllers / path.lstrip("/") / name
                if _count_in(counter) is not None:
                    return counter
        return Path("/proc/vmstat")

    def _is_being_killed(self) -> bool:
        pending = re.search(r"ShdPnd:\s*(\w+)", (self._process / "status").read_text())
        return bool(pending and int(pending[1], 16) & 1 << signal.SIGKILL - 1)


def _count_in(counter: Path) -> int | None:
    with suppress(OSError):
        if found := re.search(r"(?m)^oom_kill (\d+)", counter.read_text()):
            return int(found[1])
    return None
