"""Requests to the engines and events from them. Only this module touches ipyparallel's Client.

Its views and results are not used: they wait for all ranks, cache what they carry, swallow
interrupts, and after a death go on silently with the survivors.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ipyparallel
from ipyparallel.client.client import unpack_message
from traitlets.log import get_logger

from hvdnb.errors import HvdnbError
from hvdnb.internals.jupyter import IPYPARALLEL
from hvdnb.protocol.cluster_folder import KEY_FOLDER
from hvdnb.protocol.events import EVENT, Event, is_not_about_signing
from hvdnb.protocol.requests import REQUEST, Reply, Request, decode_reply, encode_request

Listener = Callable[[str, int, Event], None]


def connection_file(folder: Path) -> Path:
    return folder / KEY_FOLDER / "security" / "ipcontroller-client.json"


class Link(ipyparallel.Client):
    """The sockets to one cluster's controller."""

    def __init__(self, folder: Path, listener: Listener) -> None:
        IPYPARALLEL.check()
        self._listener = listener
        self._unanswered: dict[str, tuple[Request[Any], Future[Any]]] = {}
        logger: Any = get_logger()
        logger.addFilter(is_not_about_signing)
        try:
            super().__init__(str(connection_file(folder)), profile_dir=str(folder / KEY_FOLDER))
        finally:
            logger.removeFilter(is_not_about_signing)

    def engines(self) -> list[str]:
        """Addresses of the registered engines, in no useful order: an id need not be a rank."""
        return list(self._engines.values())

    def request(
        self, engines: Sequence[str], request: Request[Reply], buffers: Sequence[memoryview] = ()
    ) -> list[Future[Reply]]:
        content = encode_request(request)
        messages = [self.session.msg(REQUEST, content) for _ in engines]
        futures: list[Future[Reply]] = [Future() for _ in engines]

        # On the IO thread, where no interrupt can leave some ranks without the request.
        def send() -> None:
            stream = self._control_stream if request.is_urgent else self._mux_stream
            for engine, message, future in zip(engines, messages, futures, strict=True):
                self._unanswered[message["msg_id"]] = request, future
                self.session.send(stream, message, ident=engine.encode(), buffers=list(buffers))

        self._io_loop.add_callback(send)
        return futures

    def activate(self, *_: Any, **__: Any) -> None:
        """Leaves %%px to the user's own clusters."""

    @unpack_message
    def _dispatch_reply(self, message: dict[str, Any]) -> None:
        unanswered = self._unanswered.pop(message["parent_header"].get("msg_id"), None)
        if unanswered is None:
            return
        request, future = unanswered
        try:
            future.set_result(decode_reply(request, message["content"], message["buffers"]))
        except HvdnbError as error:
            future.set_exception(error)

    _dispatch_single_reply = _dispatch_reply

    @unpack_message
    def _dispatch_iopub(self, message: dict[str, Any]) -> None:
        if message["msg_type"] == EVENT:
            content = message["content"]
            self._listener(content["job"], content["rank"], Event.decode(content["event"]))
