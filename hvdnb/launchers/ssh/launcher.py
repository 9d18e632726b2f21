"""Starts the agents as children: on this host directly, and on others through ssh."""

import os
import re
import shlex
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hvdnb.agent.ticket import Ticket
from hvdnb.config.hosts import Host
from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import ClusterError
from hvdnb.launchers import variables
from hvdnb.launchers.base import Launcher
from hvdnb.placement.layout import hosts_needed
from hvdnb.system.children import Child

# Ever more rarely, since hosts ban those who call too often.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 10.0
_CONNECT_SECONDS = 10
_SSH_FAILED = 255
_NOT_UP_YET = re.compile(
    "Connection (refused|reset)|timed out|No route to host|is unreachable|Could not resolve"
    "|exchange_identification|System is booting"
)
# A jump host that refuses the login also breaks the connection.
_REFUSED = re.compile("(Permission|Access) denied|Host key verification|authentication failures")


def _is_this_host(host: Host) -> bool:
    name = socket.gethostname()
    return host.address in ("localhost", "127.0.0.1", name, name.partition(".")[0])


class SshLauncher(Launcher):
    """Keeps one child for each host, and calls again where a host is not up yet."""

    def __init__(self, spec: ClusterSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        self.hosts = hosts_needed(spec.hosts or [Host(socket.gethostname())], spec)
        self.is_remote = len(self.hosts) > 1 or not _is_this_host(self.hosts[0])
        self._children: dict[str, Child] = {}
        self._retry_at: dict[str, float] = {}
        self._pauses = {host.name: _FIRST_RETRY_SECONDS for host in self.hosts}
        self._last_outputs: dict[str, str] = {}

    def describe(self) -> str:
        return "\n".join(f"{shlex.join(self._command(host))} &" for host in self.hosts)

    def rehearse(self) -> None:
        def log_in(host: Host) -> None:
            # tcsh has no `command`.
            look = ["sh", "-c", 'command -v "$0"', self._agent_command()[0]]
            call = self._spawn(self._ssh(host, shlex.join(look)))
            call.wait(2 * _CONNECT_SECONDS)
            call.process.kill()
            if status := call.process.wait():
                raise ClusterError(self._failure(host, status, call.words))

        with ThreadPoolExecutor(32) as pool:
            list(pool.map(log_in, [host for host in self.hosts if not _is_this_host(host)]))

    def start(self, ticket: Ticket) -> None:
        self._ticket = ticket
        for host in self.hosts:
            self._call(host)

    def check(self, absent: list[str]) -> None:
        for host in self.hosts:
            child = self._children[host.name]
            status = child.process.poll()
            with suppress(OSError):
                os.write(1, child.read().encode(errors="replace"))
            if status is None:
                continue
            self._last_outputs[host.name] = child.words
            if host.name not in absent:
                continue
            may_come_up = _NOT_UP_YET.search(child.words) and not _REFUSED.search(child.words)
            if status != _SSH_FAILED or not may_come_up:
                raise ClusterError(self._failure(host, status, child.words))
            now, pause = time.monotonic(), self._pauses[host.name]
            if now > self._retry_at.setdefault(host.name, now + pause):
                del self._retry_at[host.name]
                self._pauses[host.name] = min(2 * pause, _LAST_RETRY_SECONDS)
                self._call(host)

    def environment(self) -> dict[str, str]:
        return variables.for_other_hosts()

    def last_output(self, host: str) -> str:
        return self._last_outputs.get(host, "")

    def _command(self, host: Host) -> list[str]:
        if _is_this_host(host):
            return self._agent_command()
        command = ["exec", "env", *variables.needed_to_start(), *self._agent_command()]
        return self._ssh(host, shlex.join(command))

    def _ssh(self, host: Host, text: str) -> list[str]:
        # ssh takes the first value of an option, so the user's win.
        ours = ["-T", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={_CONNECT_SECONDS}"]
        return ["ssh", *self._spec.ssh_args, *ours, host.address, text]

    def _spawn(self, command: list[str], **options: Any) -> Child:
        try:
            return Child(command, **options)
        except OSError as error:
            raise ClusterError(
                f"{command[0]} cannot be run ({error.strerror}). Install it."
            ) from None

    def _call(self, host: Host) -> None:
        child = self._spawn(self._command(host), stdin=subprocess.PIPE, bufsize=0)
        self._children[host.name] = child
        assert child.process.stdin
        with suppress(BrokenPipeError), child.process.stdin as pipe:
            pipe.write(f"{replace(self._ticket, name=host.name).encode()}\n".encode())

    def _failure(self, host: Host, status: int, words: str) -> str:
        remedy = ""
        if status == _SSH_FAILED:
            remedy = (
                f"`ssh {host.address}` has to work without a prompt: accept its host key, and "
                "use ssh-copy-id or an ssh agent. --ssh-args passes more options."
            )
        elif status == 127 or not words or "No module named" in words:
            remedy = (
                f"Every host needs hvdnb's environment at {self._agent_command()[0]}; "
                "--python names another path."
            )
        return f"The workers could not be started on {host.name}:\n{words}\n{remedy}".strip()
