"""An agent's connection to the coordinator, and the signals that end the agent."""

import signal
from collections.abc import Sequence
from contextlib import suppress

import zmq

from hvdnb.agent import messages
from hvdnb.protocol import codec

_IDLE_POLL_SECONDS = 0.5


class Line:
    """It lasts as long as the agent's process, through all generations of workers."""

    def __init__(self, socket: zmq.Socket, coordinator_address: str) -> None:
        self.coordinator_address = coordinator_address
        self._socket = socket
        self._hang_ups = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self.signal: signal.Signals | None = None
        # Whether the coordinator has gone, or wants no more of this agent.
        self.is_dismissed = False
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, self._hear_signal)

    @property
    def is_open(self) -> bool:
        return not (self.signal or self.is_dismissed)

    def send(self, message: messages.Message) -> None:
        with suppress(zmq.Again):  # The coordinator has gone.
            self._socket.send_string(codec.encode(message), zmq.NOBLOCK)

    def wait(self, descriptors: Sequence[int], seconds: float) -> list[object]:
        """Returns at a message too. The result holds the descriptors that can be read."""
        return zmq.select([self._socket, self._hang_ups, *descriptors], [], [], seconds)[0]

    def receive(self) -> messages.ToAgent | None:
        """Does not wait. A coordinator that has gone counts as one that says `Stop`."""
        if self._socket.poll(0):
            message = codec.decode(self._socket.recv(), messages.ToAgent)
        elif self._hang_ups.poll(0):
            message = messages.Stop(for_good=True)
        else:
            return None
        if isinstance(message, messages.Stop) and message.for_good:
            self.is_dismissed = True
        return message

    def next_welcome(self) -> messages.Welcome | None:
        while self.is_open:
            self.wait([], _IDLE_POLL_SECONDS)
            if isinstance(message := self.receive(), messages.Welcome):
                return message
        return None

    def _hear_signal(self, number: int, _: object) -> None:
        self.signal = signal.Signals(number)
