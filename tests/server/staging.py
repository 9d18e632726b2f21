"""Records of clusters that this machine could not run, such as queued or very large ones."""

import secrets
import shutil
import socket
import subprocess
import sys
import time

from hvdnb.client.registry import Record
from hvdnb.config.spec import ClusterSpec
from hvdnb.coordinator.state import State
from hvdnb.placement.gpus import Gpu
from hvdnb.placement.layout import Placement
from hvdnb.placement.topology import Core, Topology
from hvdnb.protocol.endings import END_FILE
from hvdnb.system.processes import ProcessId


def gpu_nodes(count):
    """Fields of a `State`: nodes of 2 sockets, 32 cores and 8 GPUs, with 8 ranks of 3 cores."""
    cores = tuple(Core(core // 16, core // 16, (core, core + 32)) for core in range(32))
    topology = Topology(cores, tuple(Gpu(str(gpu)) for gpu in range(8)))
    names = [f"gpu{node:03}" for node in range(count)]
    placements = [
        Placement(8 * node + i, name, i, [4 * i, 4 * i + 1, 4 * i + 2], i // 4, str(i), 3)
        for node, name in enumerate(names)
        for i in range(8)
    ]
    return {"placements": placements, "topologies": dict.fromkeys(names, topology)}


class Stage:
    """Each record's coordinator is a process that only waits."""

    def __init__(self, server):
        self._root = server.state / "hvdnb" / "clusters"
        self._made = []

    def add(self, name, host=None, ended=None, options=None, **state):
        coordinator = subprocess.Popen([sys.executable, "-Sc", "input()"], stdin=subprocess.PIPE)
        record = Record(
            self._root / secrets.token_hex(4),
            name,
            host or socket.gethostname(),
            time.time(),
            ProcessId.of(coordinator.pid),
            ClusterSpec.from_options(options or {}),
        )
        self._made.append((coordinator, record.folder))
        State(**state).write(record.folder)
        if ended:
            (record.folder / END_FILE).write_text(ended)
        record.save()
        return record

    def clear(self):
        for coordinator, folder in self._made:
            with coordinator:
                coordinator.kill()
            shutil.rmtree(folder, ignore_errors=True)
