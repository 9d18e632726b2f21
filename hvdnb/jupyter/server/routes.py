"""The sidebar's routes. Each needs Jupyter's login, and its authorizer's consent for `hvdnb`."""

import asyncio
import json
import os
import subprocess
from collections.abc import Awaitable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.serverapp import ServerApp
from jupyter_server.utils import url_path_join
from tornado import web

from hvdnb.client import registry
from hvdnb.client.redaction import redact
from hvdnb.errors import HvdnbError, UsageError
from hvdnb.jupyter.server import logs, past_cells
from hvdnb.jupyter.server.manager import Manager, UnknownCluster
from hvdnb.jupyter.server.model import FORMAT
from hvdnb.system.logs import log_to_stderr
from hvdnb.system.processes import python_command

_FORM_SECONDS = 20


class _Handler(APIHandler):
    auth_resource = "hvdnb"

    def initialize(self, manager: Manager) -> None:
        self.manager = manager

    async def prepare(self) -> None:  # type: ignore[override]
        # Polling must not keep an idle server from being culled.
        self._track_activity = self.request.method != "GET"
        await super().prepare()

    async def answer(self, work: Awaitable[dict[str, Any]]) -> None:
        try:
            body = await work
        except HvdnbError as error:
            is_usage = isinstance(error, UsageError)
            self.set_status(404 if isinstance(error, UnknownCluster) else 400 if is_usage else 409)
            body = {"message": str(error)}
        await self.finish(json.dumps({"format": FORMAT, **body}))

    def _folder(self, path: object) -> Path:
        root = self.manager.root
        folder = Path(os.path.normpath(root / str(path).lstrip("/")))
        if not (folder.is_relative_to(root) and os.path.isdir(folder)):
            raise UsageError(f"{path!r} is not a folder of this server. Give the notebook's.")
        return folder


class ClustersHandler(_Handler):
    """Lists the user's clusters."""

    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self.answer(self._list())

    async def _list(self) -> dict[str, Any]:
        return {"clusters": [asdict(view) for view in await self.manager.clusters()]}


class LogHandler(_Handler):
    """Gives the end of a cluster's log."""

    @web.authenticated
    @authorized
    async def get(self, id: str, source: str) -> None:
        await self.answer(self._read(id, source))

    async def _read(self, id: str, source: str) -> dict[str, Any]:
        record, lines = await self.manager.find(id), self.get_query_argument("lines", "200")
        return {"text": await asyncio.to_thread(logs.read_tail, record, source, lines)}


class RunsHandler(_Handler):
    """Lists a folder's past cells that have results."""

    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self.answer(asyncio.to_thread(self._list, self.get_query_argument("folder", "")))

    def _list(self, folder: str) -> dict[str, Any]:
        return {"cells": [asdict(cell) for cell in past_cells.with_results(self._folder(folder))]}


class ActionHandler(_Handler):
    """Interrupts, restarts or stops a cluster."""

    @web.authenticated
    @authorized("execute")
    async def post(self, id: str, action: str) -> None:
        await self.answer(self._act(id, action))

    async def _act(self, id: str, action: str) -> dict[str, Any]:
        await self.manager.act(id, action)
        return {}


class FormHandler(_Handler):
    """Describes the start form, or checks its values."""

    # A host file's errors quote it, so this can read what a kernel can.
    @web.authenticated
    @authorized("execute")
    async def post(self, topic: str) -> None:
        await self.answer(asyncio.to_thread(self._ask, topic, self.get_json_body()))

    def _ask(self, topic: str, body: object) -> dict[str, Any]:
        key, kind = ("values", dict) if topic == "check" else ("line", str)
        if not (isinstance(body, dict) and isinstance(body.get(key), kind)):
            raise UsageError(f"Send a JSON object with `{key}`, and the notebook's `folder`.")
        question = {key: body[key]}
        if topic == "check":
            for name in ("line", "cluster"):
                question[name] = body.get(name, "")
                if not isinstance(question[name], str):
                    raise UsageError(f"Send `{name}` as text, or leave it out.")
        try:
            done = subprocess.run(
                python_command("hvdnb.jupyter.server.form"),
                input=json.dumps(question),
                cwd=self._folder(body.get("folder", "")),
                stdout=subprocess.PIPE,
                text=True,
                timeout=_FORM_SECONDS,
                check=True,
            )
        except subprocess.TimeoutExpired:
            raise UsageError("The options could not be read in time. Check their paths.") from None
        answer = json.loads(done.stdout)
        if answer.get("error"):
            answer["error"] = redact(answer["error"], *registry.running())
        return answer


ROUTES = {
    r"clusters": ClustersHandler,
    r"clusters/([^/]+)/logs/([^/]+)": LogHandler,
    r"clusters/([^/]+)/(interrupt|restart|stop)": ActionHandler,
    r"runs": RunsHandler,
    r"form/(fields|check)": FormHandler,
}


def _load_jupyter_server_extension(app: ServerApp) -> None:
    log_to_stderr("server")
    shared = {"manager": Manager(app.kernel_manager, Path(app.root_dir))}
    handlers = [
        (url_path_join(app.base_url, "hvdnb", route), handler, shared)
        for route, handler in ROUTES.items()
    ]
    app.web_app.add_handlers(".*$", handlers)
