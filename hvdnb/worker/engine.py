"""ipyparallel's engine, with hvdnb's requests added to its shell and control channels."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ipyparallel.engine.app import IPEngine

from hvdnb.errors import UsageError
from hvdnb.internals.jupyter import IPYKERNEL, IPYTHON
from hvdnb.protocol.cluster_folder import profile_option
from hvdnb.protocol.events import EVENT, Event, is_not_about_signing
from hvdnb.protocol.requests import REPLY, REQUEST, Failure, decode_request, encode_reply
from hvdnb.system.logs import log
from hvdnb.worker.service import Service


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


class Engine(IPEngine):
    """Connects a worker's `Service` to the controller."""

    rank: int
    make_service: Callable[[Any], Service]

    def serve(self, folder: Path, rank: int, make_service: Callable[[Any], Service]) -> None:
        IPYKERNEL.check()
        self.rank, self.make_service = rank, make_service
        self.log.addFilter(is_not_about_signing)
        self.initialize(
            [
                profile_option(folder),
                "--IPEngine.wait_for_url_file=600",
                "--timeout=600",
                # The supervisor and the sentinel do the nanny's work, and the coordinator ends
                # engines that have lost their controller.
                "--IPEngine.enable_nanny=False",
                "--IPEngine.max_heartbeat_misses=0",
                "--HistoryManager.enabled=False",
                "--log-level=WARN",
            ]
        )
        self.start()

    def redirect_output(self, iopub_socket: Any) -> None:
        """Called when the kernel exists and before it serves. Output is already taken care of."""
        kernel = self.kernel
        self.service = self.make_service(kernel.shell)
        kernel.shell_handlers[REQUEST] = kernel.control_handlers[REQUEST] = self._handle
        # These would swap the interrupt handler around every request.
        IPYKERNEL.patch(kernel, "pre_handler_hook", _do_nothing)
        IPYKERNEL.patch(kernel, "post_handler_hook", _do_nothing)
        # Nobody reads "busy" and "idle", which would double a cell's messages.
        IPYKERNEL.patch(kernel, "_publish_status", _do_nothing)
        # Output goes out as events of a job, not as children of a request.
        IPYTHON.patch(kernel.shell, "set_parent", _do_nothing)

    def publish(self, job: str, event: Event) -> None:
        content = {"job": job, "rank": self.rank, "event": event.encode()}
        self.session.send(self.kernel.iopub_socket, EVENT, content, ident=b"hvdnb")

    async def _handle(self, stream: Any, identity: Any, message: dict[str, Any]) -> None:
        try:
            request = decode_request(message["content"])
            reply = await self.service.answer(request, message["buffers"])
        except UsageError as error:
            reply = Failure(refused=str(error))
        except Exception:
            log.exception("a request failed")
            reply = Failure(crashed=traceback.format_exc())
        content, buffers = encode_reply(reply)
        self.session.send(stream, REPLY, content, parent=message, ident=identity, buffers=buffers)
