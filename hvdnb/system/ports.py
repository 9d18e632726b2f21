"""TCP ports for servers, anywhere or within the range that --ports allows."""

import random
import socket
from collections.abc import Collection
from contextlib import suppress

from hvdnb.errors import ClusterError

PortRange = tuple[int, int]
SHARED_PORTS = "If other clusters use the same ports, give --ports a wider range."


def reserve_port(
    address: str, allowed: PortRange | None, taken: Collection[int] = ()
) -> socket.socket:
    """While the socket is open, a server can listen on its port, and no other search finds it."""
    ports = [0]
    if allowed:
        ports = [port for port in range(allowed[0], allowed[1] + 1) if port not in taken]
        random.SystemRandom().shuffle(ports)  # Seeded ranks would all try the same.
    # The second round also takes ports whose last connections still linger.
    for reuses in (False, True):
        for port in ports:
            reservation = socket.socket()
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuses)
            with suppress(OSError):
                reservation.bind((address, port))
                reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
                return reservation
            reservation.close()
    host = socket.gethostname()
    if not allowed:
        raise ClusterError(f"No port can be opened at {address} on {host}. Check --interface.")
    raise ClusterError(
        f"Too few of the ports {allowed[0]}-{allowed[1]} are free on {host}. "
        "Give --ports a wider range, or stop another cluster."
    )


def port_of(reservation: socket.socket) -> int:
    return reservation.getsockname()[1]


def free_port(address: str, allowed: PortRange | None) -> int:
    with reserve_port(address, allowed) as reservation:
        return port_of(reservation)
