"""The coordinator's view of its agents: who has come, what they say, and who is lost."""

import os
import sysconfig
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from hvdnb.agent import messages
from hvdnb.agent.inventory import Inventory, local_interfaces
from hvdnb.agent.ticket import LEAST_PATIENCE_SECONDS
from hvdnb.config.spec import ClusterSpec
from hvdnb.config.values import name_ranks
from hvdnb.coordinator.network import listening_addresses
from hvdnb.coordinator.server import Server
from hvdnb.errors import ClusterError, EndReason
from hvdnb.launchers.base import Launcher
from hvdnb.placement.layout import Placement
from hvdnb.protocol.codec import PROTOCOL_VERSION
from hvdnb.protocol.endings import Ending
from hvdnb.protocol.rank_files import RankFiles
from hvdnb.system import logs
from hvdnb.system.logs import log

_PING_SECONDS = 0.5
_ROLL_CALL_SECONDS = 2.5
_EXIT_SECONDS = 5.0


class Agents:
    """Talks to one agent on each of the launcher's hosts."""

    def __init__(self, spec: ClusterSpec, folder: Path, launcher: Launcher) -> None:
        addresses = listening_addresses(local_interfaces(), spec.interface)
        addresses = addresses if launcher.is_remote else []
        self._server = Server(addresses, spec.ports, launcher.rendezvous)
        self._launcher = launcher
        # An agent gives up first, since it can say more about why.
        patience = max(LEAST_PATIENCE_SECONDS, spec.connect_timeout / 2)
        self.ticket = structs.replace(self._server.ticket, patience=patience)
        # By the hosts' names.
        self._peers: dict[str, str] = {}
        self._ping_at = self._saving_until = 0.0
        self._begin(spec, folder)

    def _begin(self, spec: ClusterSpec, folder: Path) -> None:
        """What belongs to one generation of workers."""
        self._spec, self._folder = spec, folder
        self.inventories: dict[str, Inventory] = {}
        self._leaving: set[str] = set()
        self._gone: set[str] = set()
        self._staying: set[str] = set()
        self._placements: Sequence[Placement] = ()
        self.notes: list[str] = []
        self._is_stopping = False
        # As far as the agents have told.
        self.gone_ranks: set[int] = set()
        self._first_cause: Ending | None = None

    def begin_again(self, spec: ClusterSpec, folder: Path) -> None:
        """For agents that have stayed."""
        self._begin(spec, folder)
        for peer in self._peers.values():
            self._welcome(peer, PROTOCOL_VERSION)

    @property
    def have_come(self) -> bool:
        return bool(self._peers)

    def all_stay(self) -> bool:
        """Whether all have ended their workers, and wait for more."""
        return self._peers.keys() <= self._staying

    def all_still_stay(self) -> bool:
        """Looks now, instead of at the next ping."""
        self._ping_at = 0.0
        self.listen(0)
        return self.all_stay()

    def absent(self) -> list[str]:
        return [host.name for host in self._launcher.hosts if host.name not in self._peers]

    def unsurveyed(self) -> list[str]:
        return [name for name in self._peers if name not in self.inventories]

    def assign(self, placements: Sequence[Placement]) -> None:
        self._placements = placements

    def send(self, host: str, message: messages.ToAgent) -> bool:
        return self._server.send(self._peers[host], message)

    def listen(self, seconds: float) -> None:
        """Raises when an agent leaves or is lost."""
        lost = self._hung_up()
        self.gone_ranks.update(each.rank for each in self._placements if each.host in lost)
        # What a lost agent said last is still to be read.
        for peer, message in self._server.receive(0 if lost else seconds):
            self._hear(peer, message)
        if lost and not self._is_stopping:
            raise self._loss(lost).as_error()
        self._gone.update(lost)
        self._staying.difference_update(lost)

    def expect_end(self) -> None:
        """From now on, `listen` does not raise."""
        self._is_stopping = True

    def stop(self, for_good: bool) -> None:
        self.expect_end()
        for name in self._peers:
            self.send(name, messages.Stop(for_good))

    def find_cause(self) -> Ending | None:
        """After `stop`: a lost host or a killed worker."""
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
        return [name for name in self._peers if not self.send(name, messages.Ping())]

    def _loss(self, names: list[str]) -> Ending:
        text = f"Contact with {', '.join(names)} was lost"
        if ranks := [placement.rank for placement in self._placements if placement.host in names]:
            text += f", and with it {name_ranks(ranks)}"
        text += ". The host or its network is down, or hvdnb was killed there."
        outputs = filter(None, map(self._launcher.last_output, names))
        return Ending(EndReason.HOST_LOST, "\n".join([text, *outputs]))

    def _hear(self, peer: str, message: messages.ToCoordinator) -> None:
        name = next((name for name, known in self._peers.items() if known == peer), "")
        if not isinstance(message, messages.LogLines):
            log.debug("got %s from %s", type(message).__name__, name or "a new peer")
        match message:
            case messages.Knock() if not self._is_stopping:
                self._welcome(peer, message.protocol)
            case messages.Here():
                log.info("%s has connected", message.name)
                self._peers[message.name] = peer
                self._launcher.hurry()
                if self._is_stopping:
                    self._server.send(peer, messages.Stop(for_good=True))
            case messages.Surveyed():
                usable = self._launcher.usable(name, message.inventory.topology)
                self.inventories[name] = replace(message.inventory, topology=usable)
                self.notes += message.notes
            case messages.ChildOutput():
                with suppress(OSError):
                    os.write(1, message.text.encode(errors="replace"))
            case messages.LogLines():
                logs.append(self._folder, message.text)
            case messages.StartDaemon():
                names = {inventory.hostname: name for name, inventory in self.inventories.items()}
                self.send(names[message.hostname], message)
            case messages.Ask() if 0 <= message.rank < len(self._placements):
                message.asker = peer
                self.send(self._placements[message.rank].host, message)
            case messages.Answer():
                self._server.send(message.asker, message)
            case messages.Leaving():
                self._leaving.add(name)
                for rank, text in message.logs.items():
                    with suppress(OSError):
                        RankFiles(self._folder, rank).log.write_text(text, errors="replace")
                if not self._is_stopping:
                    raise (message.ending or self._loss([name])).as_error()
            case messages.RanksGone():
                self.gone_ranks.update(message.ranks)
            case messages.Saving():
                self._saving_until = time.monotonic() + _EXIT_SECONDS
            case messages.Gone():
                self._gone.add(name)
                if message.stays:
                    self._staying.add(name)
                self._first_cause = self._first_cause or message.first_cause

    def _welcome(self, peer: str, protocol: int) -> None:
        if protocol != PROTOCOL_VERSION:
            raise ClusterError(
                "A host has another release of hvdnb than the notebook. Install the notebook's "
                "release on all hosts, and in the pods' image."
            )
        welcome = messages.Welcome(
            spec=self._spec,
            environment={**self._launcher.environment(), **self._spec.environment},
            working_folder=os.getcwd(),
            python=sysconfig.get_python_version(),
            is_remote=self._launcher.is_remote,
            may_stay=self._launcher.keeps_hosts,
        )
        self._server.send(peer, welcome)
