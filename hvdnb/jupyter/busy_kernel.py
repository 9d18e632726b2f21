"""Answers a few of the browser's messages while a cell blocks the kernel.

A click on Stop, and what a reloaded page asks in order to show its widgets, would wait until the
cell is over. All other messages still do, in their order. This leans on ipykernel 7's insides;
where those differ it does nothing, and Stop falls back on interrupting the kernel.
"""

import inspect
import json
import threading
from contextlib import suppress
from typing import Any

from IPython.core.getipython import get_ipython

_QUESTIONS = ("kernel_info_request", "comm_info_request")
_WIDGET_CONTROL = "jupyter.widget.control"


def answer_browser(comm_id: str | None) -> None:
    """`comm_id` is that of the widget whose messages cannot wait."""
    try:
        kernel = get_ipython().kernel  # type: ignore[union-attr]
        inbox = kernel.shell_channel_thread.manager.get_shell_channel_to_subshell_pair(None)
        outbox = kernel.shell_channel_thread.manager.get_subshell_to_shell_channel_socket(None)
        later, cell = kernel.shell_main, (kernel._parent_ident["shell"], kernel.get_parent("shell"))
    except (AttributeError, KeyError):
        return
    while threading.current_thread() is threading.main_thread() and inbox.to_socket.poll(0):
        frames = inbox.to_socket.recv_multipart(copy=False)
        if not _cannot_wait(kernel, frames, comm_id):
            kernel.io_loop.add_callback(later, None, frames)
            continue
        try:
            _handle(kernel, frames, outbox)
        except Exception:
            kernel.log.exception("A message could not be answered during a cell")
        finally:
            kernel.set_parent(*cell, channel="shell")
            kernel._publish_status("busy", "shell")


def _cannot_wait(kernel: Any, frames: list[Any], comm_id: str | None) -> bool:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        _, parts = kernel.session.feed_identities(frames, copy=False)
        kind = json.loads(parts[1].bytes)["msg_type"]
        if kind not in ("comm_open", "comm_msg"):
            return kind in _QUESTIONS
        content = json.loads(parts[4].bytes)
        known = kernel.comm_manager.comms.get(content["comm_id"])
        target = known.target_name if known else content.get("target_name")
        # A slow page gives up on the control channel, and asks each widget.
        is_question = content["data"].get("method") == "request_state"
        return content["comm_id"] == comm_id or target == _WIDGET_CONTROL or is_question
    return False


def _handle(kernel: Any, frames: list[Any], outbox: Any) -> None:
    identities, parts = kernel.session.feed_identities(frames, copy=False)
    message = kernel.session.deserialize(parts, content=True, copy=False)  # Checks the signature.
    kernel.set_parent(identities, message, channel="shell")
    outcome = kernel.shell_handlers[message["msg_type"]](outbox, identities, message)
    if inspect.iscoroutine(outcome):
        with suppress(StopIteration):
            outcome.send(None)  # These handlers never really wait.
    kernel._publish_status("idle", "shell")
