"""The coordinator's view of its agents: who has come, what they say, and who is lost."""

import os
import sysconfig
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hvdnb.agent.inventory import Inventory, local_interfaces
from hvdnb.agent.ticket import Message
from hvdnb.config.spec import ClusterSpec
from hvdnb.config.values import name_ranks
from hvdnb.coordinator.network import listening_addresses
from hvdnb.coordinator.server import Server
from hvdnb.errors import ClusterError
from hvdnb.launchers.base import Launcher
from hvdnb.placement.layout import Placement
from hvdnb.protocol.rank_files import RankFiles

_PING_SECONDS = 0.5
_ROLL_CALL_SECONDS = 2.5
_EXIT_SECONDS = 5.0


class Agents:
    def __init__(self, spec: ClusterSpec, folder: Path, launcher: Launcher) -> None:
        addresses = listening_addresses(local_interfaces(), spec.interface) * launcher.is_remote
        self._server = Server(addresses)
        self._spec = spec
        self._folder = folder
        self._launcher = launcher
        self.ticket = self._server.ticket
        # These go by the hosts' names.
        self.inventories: dict[str, Inventory] = {}
        self._peers: dict[str, str] = {}
        self._leaving: set[str] = set()
        self._gone: set[str] = set()
        self._placements: Sequence[Placement] = ()
        self.notes: list[str] = []
        self._ping_at = self._saving_until = 0.0
        self._is_stopping = False
        self._first_cause: str | None = None

    def absent(self) -> list[str]:
        return [host.name for host in self._launcher.hosts if host.name not in self._peers]

    def unsurveyed(self) -> list[str]:
        return [name for name in self._peers if name not in self.inventories]

    def assign(self, placements: Sequence[Placement]) -> None:
        self._placements = placements

    def send(self, host: str, type: str, /, **fields: Any) -> bool:
        return self._server.send(self._peers[host], type, **fields)

    def listen(self, seconds: float) -> None:
        """Raises when an agent leaves or is lost."""
        lost = self._hung_up()
        # What a lost agent said last is still to be read.
        for peer, message in self._server.receive(0 if lost else seconds):
            self._hear(peer, message.pop("type"), message)
        if lost and not self._is_stopping:
            raise ClusterError(self._loss(lost))
        self._gone.update(lost)

    def stop(self) -> None:
        self._is_stopping = True
        for name in self._peers:
            self.send(name, "stop")

    def find_cause(self) -> str | None:
        """After `stop`: a lost host or a killed worker, as a sentence."""
        self._listen_until(
            lambda: self._peers.keys() <= self._leaving | self._gone, _ROLL_CALL_SECONDS
        )
        lost = [name for name in self._peers if name not in self._leaving]
        self._gone.update(lost)
        self.wait_for_exit()
        return self._loss(lost) if lost else self._first_cause

    def wait_for_exit(self) -> None:
        self._listen_until(lambda: self._peers.keys() <= self._gone, _EXIT_SECONDS)

    def _listen_until(self, condition: Callable[[], bool], seconds: float) -> None:
        give_up_at = time.monotonic() + seconds
        while not condition() and time.monotonic() < max(give_up_at, self._saving_until):
            self.listen(0.02)

    def _hung_up(self) -> list[str]:
        if time.monotonic() < self._ping_at:
            return []
        self._ping_at = time.monotonic() + _PING_SECONDS
        return [name for name in self._peers if not self.send(name, "ping")]

    def _loss(self, names: list[str]) -> str:
        ranks = [placement.rank for placement in self._placements if placement.host in names]
        said = "".join(f"\n{words}" for words in map(self._launcher.last_output, names) if words)
        return (
            f"Contact with {', '.join(names)} was lost"
            + f", and with it {name_ranks(ranks)}" * bool(ranks)
            + f". The host or its network is down, or hvdnb was killed there.{said}"
        )

    def _hear(self, peer: str, type: str, message: Message) -> None:
        name = next((name for name, known in self._peers.items() if known == peer), "")
        match type:
            case "knock" if not self._is_stopping:
                self._server.send(
                    peer,
                    "welcome",
                    spec=asdict(self._spec),
                    environment=self._launcher.environment() | self._spec.environment,
                    working_folder=os.getcwd(),
                    python=sysconfig.get_python_version(),
                    is_remote=self._launcher.is_remote,
                )
            case "here":
                self._peers[message["name"]] = peer
                self._launcher.hurry()
                if self._is_stopping:
                    self._server.send(peer, "stop")
            case "inventory":
                found = Inventory.from_json(message["inventory"])
                usable = self._launcher.usable(found.topology)
                self.inventories[name] = replace(found, topology=usable)
                self.notes += message["notes"]
            case "output":
                with suppress(OSError):
                    os.write(1, message["text"].encode(errors="replace"))
            case "daemon":
                names = {inventory.hostname: name for name, inventory in self.inventories.items()}
                self.send(names[message["host"]], "daemon", text=message["text"])
            case "ask" if 0 <= message["rank"] < len(self._placements):
                self.send(self._placements[message["rank"]].host, "ask", asker=peer, **message)
            case "answer":
                self._server.send(message.pop("asker"), "answer", **message)
            case "leaving":
                self._leaving.add(name)
                for rank, text in message["logs"].items():
                    with suppress(OSError):
                        RankFiles(self._folder, int(rank)).log.write_text(text, errors="replace")
                if not self._is_stopping:
                    raise ClusterError(message["reason"])
            case "saving":
                self._saving_until = time.monotonic() + _EXIT_SECONDS
            case "gone":
                self._gone.add(name)
                self._first_cause = self._first_cause or message["first_cause"]
