"""Finds who can start a cluster again, before it is stopped."""

import asyncio
import os
import queue
import subprocess
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

from hvdnb.client.owner import Owner
from hvdnb.client.registry import Record
from hvdnb.errors import ClusterError, UsageError
from hvdnb.system.processes import python_command

_REVIVAL = "hvdnb.jupyter.server.revival"


def plan_restart(record: Record, kernels: Any) -> Callable[[], Awaitable[None]]:
    """Returns what is to be done after the stop. `kernels` is the server's kernel manager."""
    owner = Owner.read(record)
    if owner and owner.process.is_alive():
        if owner.kernel in kernels:
            return partial(_in_kernel, record, owner, kernels.get_kernel(owner.kernel))
    elif record.spec.keep:
        return _like_its_first_start(record)
    raise UsageError(
        f"{record.name} belongs to a process outside this JupyterLab. Use `%hvd restart` there."
    )


async def _in_kernel(record: Record, owner: Owner, kernel: Any) -> None:
    """The request waits its turn behind the cell that the kernel is running."""
    # An expression passes by input transformers, such as that of `%hvd auto`.
    call = f"__import__('importlib').import_module({_REVIVAL!r}).revive({str(record.folder)!r})"
    client = kernel.client()
    client.session.session = uuid.uuid4().hex  # Its socket's identity, which the server also uses.
    client.start_channels(iopub=False, stdin=False, hb=False, control=False)
    try:
        reply: dict[str, Any] = {"status": "aborted"}
        # A cell that fails, as one does whose workers stop, discards the requests behind it.
        while reply["status"] == "aborted":
            client.execute("", silent=True, user_expressions={"call": call}, allow_stdin=False)
            reply = await _next_reply(client, owner)
    finally:
        client.stop_channels()
    outcome = reply["user_expressions"]["call"] if reply["status"] == "ok" else reply
    if outcome["status"] != "ok":
        raise ClusterError(outcome["evalue"] or outcome["ename"])


async def _next_reply(client: Any, owner: Owner) -> dict[str, Any]:
    while owner.process.is_alive():
        with suppress(queue.Empty):
            return (await client.get_shell_msg(timeout=1))["content"]
    raise ClusterError("The notebook's kernel has ended. Run its `%hvd start` line again.")


def _like_its_first_start(record: Record) -> Callable[[], Awaitable[None]]:
    """The coordinator has its kernel's interpreter, folder and variables, unlike the server."""
    try:
        coordinator = psutil.Process(record.coordinator.pid)
        python, folder, variables = (
            coordinator.cmdline()[0],
            coordinator.cwd(),
            coordinator.environ(),
        )
    except (psutil.Error, IndexError):
        raise UsageError(f"{record.name} has ended. Start it from a notebook.") from None
    if not os.path.isdir(folder):
        raise UsageError(f"The working folder of {record.name} is gone. Start it from a notebook.")
    command = python_command(_REVIVAL, record.folder, python=python)
    return partial(_in_new_process, command, folder, variables)


async def _in_new_process(command: list[str], folder: str, variables: dict[str, str]) -> None:
    process = await asyncio.create_subprocess_exec(
        *command,
        cwd=folder,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    reason, noise = await process.communicate()
    if process.returncode:
        raise ClusterError((reason or noise[-2000:]).decode(errors="replace").strip())
