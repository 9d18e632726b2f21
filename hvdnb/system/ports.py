"""TCP ports for the servers that frameworks start."""

import socket


def free_port(address: str) -> int:
    with socket.socket() as probe:
        probe.bind((address, 0))
        return probe.getsockname()[1]
