"""How an agent or a notebook reaches the coordinator: JSON over ZeroMQ, encrypted with CURVE."""

import os
from typing import NamedTuple

import zmq
from msgspec import Struct, field

from hvdnb.protocol import codec

# Holds the ticket where standard input cannot.
TICKET_VARIABLE = "HVDNB_TICKET"
# Names the host where all agents get the same ticket.
NAME_VARIABLE = "HVDNB_HOST_NAME"
LOOPBACK = "127.0.0.1"
# A host that has been silent for this long is lost.
SILENCE_SECONDS = 20
# The exit status of an agent that cannot reach the coordinator.
UNREACHABLE_STATUS = os.EX_UNAVAILABLE
LEAST_PATIENCE_SECONDS = 15.0


class Rendezvous(NamedTuple):
    """The coordinator's key and port, where agents start by themselves and cannot be told."""

    secret_key: str
    port: int


class Ticket(Struct, frozen=True):
    """Whoever holds it can run code on the hosts, so it is in no command line, log or dry run."""

    key: str
    coordinator_host: str = field(name="keeper_host")  # As earlier releases have stored it.
    # By address, loopback first and then the likeliest.
    ports: dict[str, int]
    # What the launcher calls the agent's host, unless the scheduler says so itself.
    name: str | None = None
    # For how many seconds an agent calls.
    patience: float = LEAST_PATIENCE_SECONDS

    def encode(self) -> str:
        return codec.encode(self)

    @classmethod
    def decode(cls, text: str) -> "Ticket":
        return codec.decode(text, cls)

    def connect(self, address: str) -> zmq.Socket:
        socket: zmq.Socket = zmq.Context.instance().socket(zmq.DEALER)
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = self.key.encode()
        socket.linger, socket.reconnect_ivl = 0, -1
        if address != LOOPBACK:
            expect_heartbeats(socket)
        socket.connect(f"tcp://{address}:{self.ports[address]}")
        return socket


def expect_heartbeats(socket: zmq.Socket) -> None:
    """ZeroMQ's own thread answers them, so a slow disk does not look like a lost host."""
    socket.heartbeat_ivl, socket.heartbeat_timeout = 1000, 1000 * SILENCE_SECONDS
