"""A memory limit that the kernel enforces, as under Slurm or in a container. It needs root."""

import os
from contextlib import contextmanager
from pathlib import Path

from support import eventually


@contextmanager
def limited_group():
    """The `cgroup.procs` of a control group beneath this process's own, with 300 MB."""
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().split()]
    own = {controller: path for _, controller, path in lines}
    if "memory" in own:
        parent, setting = Path("/sys/fs/cgroup/memory" + own["memory"]), "memory.limit_in_bytes"
    else:
        parent, setting = Path("/sys/fs/cgroup"), "memory.max"
    (group := parent / f"hvdnb-test-{os.getpid()}").mkdir()
    members = group / "cgroup.procs"
    try:
        (group / setting).write_text("300M")
        yield members
    finally:
        eventually(lambda: not members.read_text(), 10)
        group.rmdir()
