"""ipyparallel's controller, set up for one private cluster: `python -m ... FOLDER [IP PORT...]`."""

import json
import os
import socket
import sys
from pathlib import Path
from typing import Any

from ipyparallel.controller.app import IPController

from hvdnb.protocol.cluster_folder import profile_option
from hvdnb.system.files import write_privately
from hvdnb.system.logs import log_to_folder
from hvdnb.system.ports import port_of, reserve_port
from hvdnb.system.processes import die_with_parent

_ENGINE_IP = sys.argv[2:3]
# With --ports, the coordinator has reserved these.
_engine_ports = [int(port) for port in sys.argv[3:]]
_reservations: list[socket.socket] = []


class Controller(IPController):
    """Passes requests to the workers, and their replies and events to notebooks."""

    def next_port(self, pool_name: str = "common") -> int:
        """Keeps the port reserved, so that a cluster starting beside this one cannot take it."""
        if pool_name == "engine" and sys.argv[3:]:
            return _engine_ports.pop()
        _reservations.append(reserve_port("" if _ENGINE_IP else "127.0.0.1", None))
        return port_of(_reservations[-1])

    def save_connection_dict(self, fname: str, cdict: dict[str, Any]) -> None:
        """An engine reads the file as soon as it exists, so it has to appear whole."""
        write_privately(Path(self.profile_dir.security_dir, fname), json.dumps(cdict))


if __name__ == "__main__":
    os.umask(0o077)
    os.register_at_fork(after_in_child=die_with_parent)
    log_to_folder(Path(sys.argv[1]), "controller").info("starting")
    Controller.launch_instance(
        [
            profile_option(Path(sys.argv[1])),
            # Without CURVE any local user can read the workers' output.
            "--IPController.enable_curve=True",
            # Only the engines' ports leave loopback.
            *(f"--IPController.engine_ip={address}" for address in _ENGINE_IP),
            "--location=127.0.0.1",
            # The default database keeps up to 1 GiB of past messages.
            "--nodb",
            "--usethreads",
            "--IPController.broadcast_scheduler_depth=0",
            # An engine registers at its first heartbeat, by default up to 3 s later. Deaths are
            # reported by the coordinator, so missed beats need never end an engine.
            "--HeartMonitor.period=250",
            "--HeartMonitor.max_heartmonitor_misses=1000000000",
            "--IPController.registration_timeout=3600",
            # The hub warns about each message type that it does not store.
            "--log-level=ERROR",
        ]
    )
