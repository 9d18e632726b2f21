"""`%hvd pip`: runs pip once for each environment, however many ranks and hosts share it."""

import importlib
import secrets
import site
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec

from hvdnb.errors import UsageError
from hvdnb.toolchain.environment import install_folder
from hvdnb.worker import exchange
from hvdnb.worker.context import worker


def run_pip(arguments: Sequence[str]) -> bool:
    """On all ranks. Returns whether it was this rank's turn."""
    if not _is_first_of_its_environment():
        return False
    where = f"{sys.prefix} on {socket.gethostname()}"
    if find_spec("pip") is None:
        raise UsageError(f"There is no pip in {where}. Run `{sys.executable} -m ensurepip` there.")
    command = [sys.executable, "-m", "pip", "--no-input", *arguments]
    if subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
        raise UsageError(f"pip has failed for {where}. Its own message is above.")
    return True


def find_new_packages() -> None:
    """Also those that a .pth file brings, or that are the first in the user's own folder."""
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    for folder in folders:
        site.addsitedir(folder)
    importlib.invalidate_caches()


def _is_first_of_its_environment() -> bool:
    """Equal paths on two hosts may be one folder or two. A file that one host writes tells."""
    rank, hosts = worker().rank, exchange.gather(socket.gethostname())
    token = exchange.broadcast(secrets.token_hex(8))
    firsts = sorted(map(hosts.index, set(hosts)))
    markers = {first: install_folder() / f".hvdnb-{token}-{first}" for first in firsts}
    try:
        if rank in firsts:
            with suppress(OSError):  # pip will then say that it cannot write.
                markers[rank].touch()
        exchange.gather(None)
        is_first = rank in firsts and not any(markers[n].exists() for n in firsts if n < rank)
        exchange.gather(None)
    finally:
        if rank in firsts:
            with suppress(OSError):
                markers[rank].unlink()
    return is_first
