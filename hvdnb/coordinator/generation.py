"""One start of the workers on an allocation's hosts, up to their end."""

import json
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from hvdnb.agent.messages import Prepare, StartMpiexec, WriteFile
from hvdnb.agent.ticket import LOOPBACK
from hvdnb.config.spec import ClusterSpec
from hvdnb.coordinator import network
from hvdnb.coordinator.agents import Agents
from hvdnb.coordinator.compatibility import check_hosts
from hvdnb.coordinator.plan import controller_command, plan_launch
from hvdnb.coordinator.state import ENGINE_FILE, TICKET_FILE, State
from hvdnb.errors import ClusterError, EndReason
from hvdnb.launchers.base import JobNews, Launcher
from hvdnb.protocol.cluster_folder import KEY_FOLDER, RESCUE_FOLDER, TURN_FILE
from hvdnb.protocol.rescue import rescue_limit
from hvdnb.system.files import write_privately
from hvdnb.system.logs import log
from hvdnb.system.ports import SHARED_PORTS, port_of, reserve_port
from hvdnb.system.processes import python_command, spawn

_POLL_SECONDS = 0.25
_STARTING_POLL_SECONDS = 0.05
# Pulling an image, or loading Python from a cold network file system, takes minutes.
_SURVEY_SECONDS = 900
# The channels between ipyparallel's controller and its engines.
_ENGINE_PORTS = 8


class Generation:
    """Owns the controller and the cluster's folder. `check_requests` raises to end it."""

    def __init__(
        self,
        folder: Path,
        spec: ClusterSpec,
        launcher: Launcher,
        agents: Agents,
        check_requests: Callable[[], None],
    ) -> None:
        self._folder = folder
        self._spec = spec
        self._launcher = launcher
        self._agents = agents
        self._check_requests = check_requests
        self._state = State(can_restart=launcher.keeps_hosts)
        self._job_news = JobNews()
        self._controller: subprocess.Popen | None = None
        self._reservations: list[socket.socket] = []

    @property
    def has_placed_ranks(self) -> bool:
        return self._controller is not None

    def run(self) -> NoReturn:
        """Raises the reason for the workers' end."""
        self._start()
        while True:
            self._watch(_POLL_SECONDS)

    def rescue(self, is_called_off: Callable[[], bool]) -> None:
        """After a failure: saves the variables of the ranks that still live."""
        limit = rescue_limit(self._spec.environment)
        has_controller = self._controller and self._controller.poll() is None
        if not (limit and has_controller and (self._folder / TURN_FILE).exists()):
            return
        log.info("rescuing the variables")
        self._agents.expect_end()
        self.publish(is_rescuing=True)
        rescuer = spawn(python_command("hvdnb.client.recovery.collection", self._folder, limit), 1)
        while rescuer.poll() is None and not is_called_off():
            self._agents.listen(_STARTING_POLL_SECONDS)
            self.publish(gone_ranks=sorted(self._agents.gone_ranks))
        rescuer.kill()
        if rescuer.wait():
            shutil.rmtree(self._folder / RESCUE_FOLDER, ignore_errors=True)

    def close(self) -> None:
        if self._controller:
            self._controller.kill()
            self._controller.wait()
        for reservation in self._reservations:
            reservation.close()
        shutil.rmtree(self._folder / KEY_FOLDER, ignore_errors=True)

    def _start(self) -> None:
        launcher, agents, spec = self._launcher, self._agents, self._spec
        write_privately(self._folder / TICKET_FILE, agents.ticket.encode())
        if not agents.have_come:
            log.info("starting the agents with %s", type(launcher).__name__)
            launcher.start(agents.ticket)
        self._wait(lambda: bool(launcher.hosts))
        self._wait_for_hosts(agents.absent, launcher.connect_seconds(), "did not answer")
        self._wait_for_hosts(agents.unsurveyed, _SURVEY_SECONDS, "did not get ready")
        hosts = {host: agents.inventories[host.name] for host in launcher.hosts}
        check_hosts(hosts, needs_horovod=spec.framework == "tensorflow")
        plan = plan_launch(spec, hosts, self._folder)
        log.info("placed %d ranks on %d hosts", len(plan.placements), len(hosts))
        agents.assign(plan.placements)
        for host, host_plan in zip(hosts, plan.hosts, strict=True):
            agents.send(host.name, Prepare(host_plan))
        agents.send(launcher.hosts[0].name, StartMpiexec(plan.mpiexec, needs_relay=len(hosts) > 1))
        address = network.controller_address(list(hosts.values()))
        ports = (
            self._reserve_ports(plan.launcher_ports) if spec.ports and address != LOOPBACK else []
        )
        self._controller = spawn(controller_command(self._folder, address, ports), 1)
        topologies = {host.name: found.topology for host, found in hosts.items()}
        self.publish(
            stage="",
            topologies=topologies,
            placements=plan.placements,
            notes=agents.notes,
            network=plan.network,
        )
        if launcher.is_remote:
            self._wait((self._folder / ENGINE_FILE).exists)
            engine_settings = json.loads((self._folder / ENGINE_FILE).read_text())
            for host, inventory in hosts.items():
                way = inventory.coordinator_address if address == "0.0.0.0" else address
                settings = engine_settings | {"interface": f"tcp://{way}"}
                agents.send(host.name, WriteFile(ENGINE_FILE, json.dumps(settings)))

    def _reserve_ports(self, taken: range) -> list[int]:
        ports: list[int] = []
        for _ in range(_ENGINE_PORTS):
            self._reservations.append(reserve_port("", self._spec.ports, [*taken, *ports]))
            ports.append(port_of(self._reservations[-1]))
        return ports

    def _wait_for_hosts(self, missing: Callable[[], list[str]], seconds: float, verb: str) -> None:
        began = ready_at = time.monotonic()
        while names := missing():
            if self._launcher.is_preparing_hosts():
                ready_at = time.monotonic()
            if time.monotonic() > ready_at + seconds:
                said = "".join(
                    f"\n{words}" for words in map(self._launcher.last_output, names) if words
                )
                raise ClusterError(
                    f"{', '.join(names)} {verb} within {seconds:g} s.{said}\n"
                    "Check the name and that the host is up, or raise --connect-timeout.",
                    reason=EndReason.NO_ANSWER,
                )
            if self._launcher.is_remote and time.monotonic() > began + 2:
                self.publish(stage=f"Waiting for {', '.join(names[:8])}")
            self._watch(_STARTING_POLL_SECONDS)

    def _wait(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._watch(_STARTING_POLL_SECONDS)

    def _watch(self, seconds: float) -> None:
        self._check_requests()
        self._agents.listen(seconds)
        self._launcher.check(self._agents.absent())
        if (news := self._launcher.news) != self._job_news:
            log.debug("%s", news)
            self._job_news = news
            self.publish(
                job=news.job, ends_at=news.ends_at, stage=news.waits, is_queued=bool(news.waits)
            )
        if self._controller and self._controller.poll() is not None:
            text = f"The controller exited with status {self._controller.returncode}."
            raise ClusterError(f"{text} {SHARED_PORTS}" if self._spec.ports else text)

    def publish(self, **news: object) -> None:
        if (state := replace(self._state, **news)) != self._state:  # type: ignore[arg-type]
            with suppress(OSError):  # A full disk is no reason to end the workers.
                state.write(self._folder)
                self._state = state
