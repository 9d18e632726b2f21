"""The coordinator's socket, for the agents and for notebooks that have a question for one."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress

import zmq

from hvdnb.agent.messages import Message, ToCoordinator
from hvdnb.agent.ticket import LOOPBACK, Rendezvous, Ticket, expect_heartbeats
from hvdnb.protocol import codec
from hvdnb.system.ports import PortRange, port_of, reserve_port


class Server:
    """Listens on loopback and on `addresses`, for those who hold its `ticket`."""

    def __init__(
        self, addresses: Sequence[str], allowed: PortRange | None, agreed: Rendezvous | None
    ) -> None:
        self.socket = zmq.Socket(zmq.Context.instance(), zmq.ROUTER)
        secret = agreed.secret_key.encode() if agreed else zmq.curve_keypair()[1]
        self.socket.curve_secretkey = secret
        self.socket.curve_server = self.socket.router_mandatory = True
        self.socket.sndhwm = 0
        if agreed:
            allowed = (agreed.port, agreed.port)
        ports = {LOOPBACK: self._bind(LOOPBACK, allowed if agreed else None)}
        expect_heartbeats(self.socket)  # Only on the addresses that follow.
        for address in addresses:
            with suppress(zmq.ZMQError):
                ports[address] = self._bind(address, allowed)
        self.ticket = Ticket(zmq.curve_public(secret).decode(), socket.gethostname(), ports)

    def _bind(self, address: str, allowed: PortRange | None) -> int:
        if not allowed:
            return self.socket.bind_to_random_port(f"tcp://{address}")
        with reserve_port(address, allowed) as reservation:
            self.socket.bind(f"tcp://{address}:{port_of(reservation)}")
            return port_of(reservation)

    def send(self, peer: str, message: Message) -> bool:
        """False if the peer has hung up or fallen silent."""
        try:
            frames = [bytes.fromhex(peer), codec.encode(message).encode()]
            self.socket.send_multipart(frames, zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def receive(self, seconds: float) -> Iterator[tuple[str, ToCoordinator]]:
        while self.socket.poll(int(1000 * seconds)):
            seconds = 0
            peer, text = self.socket.recv_multipart()
            yield peer.hex(), codec.decode(text, ToCoordinator)
