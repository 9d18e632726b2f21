"""What a launcher runs on each host: `python -m hvdnb.agent FOLDER`, given a ticket."""

import os
import socket
import sys
import time
from itertools import cycle
from pathlib import Path

import zmq

from hvdnb.agent.agent import Agent
from hvdnb.agent.inventory import local_interfaces
from hvdnb.agent.line import Line
from hvdnb.agent.messages import Knock, Welcome
from hvdnb.agent.ticket import LOOPBACK, NAME_VARIABLE, TICKET_VARIABLE, UNREACHABLE_STATUS, Ticket
from hvdnb.protocol import codec
from hvdnb.protocol.codec import PROTOCOL_VERSION
from hvdnb.system.processes import adopt_orphans

_HEAD_START_MILLISECONDS = 300
_PAUSE_MILLISECONDS = 1000
# Earlier calls stay open, since a slow line may still answer.
_OPEN_CALLS = 50


def _call_coordinator(ticket: Ticket, name: str) -> tuple[zmq.Socket, str, Welcome]:
    """Tries all of the coordinator's addresses, each with a head start on the next.

    Then it tries them again: a network policy refuses a new pod until it has learnt of it.
    """
    if ticket.coordinator_host == socket.gethostname():
        addresses = list(ticket.ports)
    else:  # An address that both hosts have, as docker0's, leads nowhere.
        own = {LOOPBACK, *(address.partition("/")[0] for address in local_interfaces())}
        addresses = [address for address in ticket.ports if address not in own]
    poller = zmq.Poller()
    calls: dict[zmq.Socket, str] = {}
    give_up_at = time.monotonic() + ticket.patience
    for address in cycle(addresses):
        if time.monotonic() > give_up_at:
            break
        if len(calls) == _OPEN_CALLS:
            oldest = next(iter(calls))
            poller.unregister(oldest)
            oldest.close()
            del calls[oldest]
        call = ticket.connect(address)
        calls[call] = address
        call.send_string(codec.encode(Knock(PROTOCOL_VERSION)))
        poller.register(call, zmq.POLLIN)
        is_last = address == addresses[-1]
        for line, _ in poller.poll(_PAUSE_MILLISECONDS if is_last else _HEAD_START_MILLISECONDS):
            for other in calls.keys() - {line}:
                other.close()
            return line, calls[line], codec.decode(line.recv(), Welcome)
    print(
        f"{name} cannot connect to the notebook's host, {ticket.coordinator_host}, at "
        f"{', '.join(addresses) or 'any address'}. Let the firewall accept the hosts' connections, "
        "name the ports that it accepts with --ports, choose another network with --interface, "
        "or run the notebook on one of the hosts.",
        file=sys.stderr,
    )
    sys.exit(UNREACHABLE_STATUS)


def main() -> None:
    ticket = Ticket.decode(os.environ.pop(TICKET_VARIABLE, "") or sys.stdin.readline())
    scheduled = os.environ.pop(NAME_VARIABLE, "") or os.environ.get("SLURMD_NODENAME")
    name = ticket.name or scheduled or socket.gethostname()
    connection, address, first_welcome = _call_coordinator(ticket, name)
    adopt_orphans()
    line, own_environment = Line(connection, address), dict(os.environ)
    welcome: Welcome | None = first_welcome
    try:
        while welcome:
            Agent(line, name).run(Path(sys.argv[1]), welcome)
            os.environ.clear()
            os.environ.update(own_environment)
            welcome = line.next_welcome() if welcome.may_stay else None
    finally:
        zmq.Context.instance().destroy(linger=1000)


if __name__ == "__main__":
    main()
