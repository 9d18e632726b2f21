"""What each pod of an exported Job runs: `python -m hvdnb.batch.in_pod SCRIPT MAX_RESTARTS`.

All pods offer an agent to pod 0, which also runs the script as `hvdnb run` does.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import zmq

from hvdnb.agent.nameless_user import make_up_user
from hvdnb.agent.ticket import LOOPBACK, TICKET_VARIABLE, UNREACHABLE_STATUS, Ticket
from hvdnb.errors import HvdnbError, UsageError
from hvdnb.launchers.kubernetes.exported_job import (
    BEGINNING_VARIABLE,
    KEY_VARIABLE,
    PODS_VARIABLE,
    JobPods,
)
from hvdnb.system.files import write_privately
from hvdnb.system.processes import python_command

_PAUSE_SECONDS = 0.5
# Each round of calls asks for pod 0's address anew, since that pod may have been replaced.
_CALLING_SECONDS = 5.0


def main() -> int:
    folder = Path(tempfile.mkdtemp(prefix="hvdnb-pod-"))
    make_up_user(folder)
    index, is_over = int(os.environ["JOB_COMPLETION_INDEX"]), threading.Event()
    arguments = (JobPods.here(), index, dict(os.environ), is_over)
    agents = threading.Thread(target=_offer_agents, args=arguments, daemon=True)
    agents.start()
    if index == 0:
        return _run_script(sys.argv[1], int(sys.argv[2]), folder)
    # The agent is left to go on, so that pod 0 can have the ranks save first.
    signal.signal(signal.SIGTERM, lambda *_: is_over.set())
    agents.join()
    return 128 + signal.SIGTERM  # With 0, a pod that was evicted would not be replaced.


def _run_script(script: str, max_restarts: int, folder: Path) -> int:
    from hvdnb.batch.running import run_file

    os.environ["XDG_STATE_HOME"] = str(folder)  # An earlier pod's records may be on a volume.
    os.environ[BEGINNING_VARIABLE] = str(folder / "variables.json")
    write_privately(folder / "variables.json", json.dumps(dict(os.environ)))
    try:
        return run_file(script, [], {}, max_restarts)
    except HvdnbError as error:
        print(f"hvdnb: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1


def _offer_agents(
    pods: JobPods, index: int, environment: dict[str, str], is_over: threading.Event
) -> None:
    """One for each start of the workers. Kubernetes ends this when pod 0 has ended."""
    key = zmq.curve_public(environment.pop(KEY_VARIABLE).encode()).decode()
    del environment[PODS_VARIABLE]
    first, name, said = pods.hostname(0), pods.hostname(index), ""
    while not is_over.wait(_PAUSE_SECONDS):
        try:
            address = socket.gethostbyname(f"{first}.{pods.job}") if index else LOOPBACK
        except OSError:
            news = f"hvdnb: waiting for the name {first}.{pods.job}.\n"
        else:
            ticket = Ticket(key, first, {address: pods.port}, name, _CALLING_SECONDS)
            agent = subprocess.run(
                python_command("hvdnb.agent", pods.job),
                env=environment | {TICKET_VARIABLE: ticket.encode()},
                stderr=subprocess.PIPE,
                errors="replace",
            )
            news = agent.stderr
            if agent.returncode == UNREACHABLE_STATUS:
                news = f"hvdnb: waiting for {first} at {address}:{pods.port}.\n" if index else ""
        if news != said:
            print(said := news, end="", file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
