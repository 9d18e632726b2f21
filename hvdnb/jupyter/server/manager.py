"""The user's clusters as the sidebar sees them, and its actions on them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from hvdnb.agent.usage import Usage
from hvdnb.client import agents, registry
from hvdnb.client.owner import Owner
from hvdnb.client.redaction import redact
from hvdnb.client.registry import Record
from hvdnb.coordinator.state import State
from hvdnb.errors import HvdnbError, UsageError
from hvdnb.jupyter.server import last_cell
from hvdnb.jupyter.server.host_map import map_hosts
from hvdnb.jupyter.server.model import Action, ClusterView, OwnerView, Phase
from hvdnb.jupyter.server.restarting import plan_restart
from hvdnb.system.logs import log

_ENDED_SECONDS = 1800
_MOST_ENDED = 3
_ACTIONS: dict[Phase, list[Action]] = {
    "queued": ["stop"],
    "starting": ["stop"],
    "idle": ["restart", "stop"],
    "busy": ["interrupt", "restart", "stop"],
    "silent": ["restart", "stop"],
}


class UnknownCluster(UsageError):
    """No cluster has the id."""


class Manager:
    """A cluster's id is its folder's name, since an ended one may share its name with a new one."""

    def __init__(self, kernels: Any, root: Path) -> None:
        self._kernels = kernels
        self.root = root
        # These go by id.
        self._stopping: set[str] = set()
        self._restarts: dict[str, asyncio.Task[str | None]] = {}

    async def clusters(self) -> list[ClusterView]:
        """Running ones, the oldest first; then the latest that have ended."""
        records = await asyncio.to_thread(registry.all_records)
        listed = await asyncio.to_thread(self._listed, records)
        views = (asyncio.to_thread(self._view, record, records) for record in listed)
        return await asyncio.gather(*views)

    async def find(self, id: str) -> Record:
        for record in await asyncio.to_thread(registry.all_records):
            if record.folder.name == id:
                return record
        raise UnknownCluster(f"There is no cluster with the id {id!r}. Choose one from the list.")

    async def act(self, id: str, action: str) -> None:
        record = await self.find(id)
        if not record.is_here:
            raise UsageError(f"{record.name} runs on {record.host}. Manage it from there.")
        log.info("asked to %s %s", action, record.name)
        record.log.info("the sidebar asks to %s", action)
        try:
            if action == "stop":
                await self._stop(record, record.stop)
            elif await asyncio.to_thread(self._is_past, record, action):
                raise UsageError(f"{record.name} has ended. Start it from a notebook.")
            elif not (await asyncio.to_thread(record.state)).placements:
                raise UsageError(f"{record.name} is still starting. Wait for it, or stop it.")
            elif action == "interrupt":
                await asyncio.to_thread(_interrupt, record)
            elif id not in self._restarts:
                revive = plan_restart(record, self._kernels)
                self._restarts[id] = asyncio.create_task(self._restart(record, revive))
        except HvdnbError as error:
            raise type(error)(redact(str(error), record)) from None

    async def _stop(self, record: Record, how: Callable[[], None]) -> None:
        self._stopping.add(record.folder.name)
        try:
            await asyncio.to_thread(how)
        finally:
            self._stopping.discard(record.folder.name)

    async def _restart(self, record: Record, revive: Callable[[], Awaitable[None]]) -> str | None:
        """Returns why it failed. No request waits for this, since a queue can take hours."""
        try:
            await self._stop(record, record.stop_workers)
            await revive()
        except Exception as error:
            return f"The restart failed. {error}"
        return None

    def _is_past(self, record: Record, action: str) -> bool:
        if not record.ending():
            return False
        if action != "restart":
            return True
        return not (record.held_until() or self._awaits_restart(record, registry.all_records()))

    def _awaits_restart(self, record: Record, records: list[Record]) -> bool:
        """Whether it has crashed under a kernel of this server that has started no other since."""
        if not (record.is_here and _has_crashed(record)) or record.folder.name in self._restarts:
            return False
        owner = Owner.read(record)
        if not (owner and owner.connected and owner.kernel in self._kernels):
            return False
        ended_at = record.ended_at()
        later = filter(None, (Owner.read(other) for other in records if other.started > ended_at))
        return owner.process.is_alive() and all(other.process != owner.process for other in later)

    def _listed(self, records: list[Record]) -> list[Record]:
        running, crashed, ended = [], [], []
        for record in records:
            if self._is_replaced(record, records):
                continue
            if self._transition(record) or not record.why_ended():
                running.append(record)
            elif self._awaits_restart(record, records):
                crashed.append(record)
            elif record.ended_at() > time.time() - _ENDED_SECONDS:
                ended.append(record)
        return running + crashed + sorted(ended, key=Record.ended_at, reverse=True)[:_MOST_ENDED]

    def _is_replaced(self, record: Record, records: list[Record]) -> bool:
        was_restarted = record.folder.name in self._restarts and record.why_ended()
        return bool(was_restarted) and any(other.follows(record) for other in records)

    def _transition(self, record: Record) -> Phase | None:
        restart = self._restarts.get(record.folder.name)
        if restart and not restart.done():
            return "restarting"
        return "stopping" if record.folder.name in self._stopping else None

    def _view(self, record: Record, records: list[Record]) -> ClusterView:
        state, owner, reason = record.state(), Owner.read(record), record.why_ended()
        usage: dict[int, Usage] = {}
        hold, has_failed = "", False
        if transition := self._transition(record):
            phase, detail = transition, ""
        elif reason:
            restart = self._restarts.get(record.folder.name)
            failure = restart.result() if restart else None
            phase, detail = "ended", failure or reason
            has_failed = bool(failure) or _has_crashed(record)
            if record.is_here and (hold := record.describe_hold()):
                detail += f"\n{hold}."
        elif not record.is_here:
            phase, detail = "elsewhere", state.stage
        else:
            usage = agents.read_usage(record) if state.placements else {}
            phase, detail = _running_phase(state, owner, usage), state.stage
        actions = _ACTIONS["idle"] if hold else _ACTIONS.get(phase, [])
        if phase == "ended" and not hold and self._awaits_restart(record, records):
            actions = ["restart"]
        run = last_cell.latest_run(record, owner)
        return ClusterView(
            id=record.folder.name,
            name=record.name,
            phase=phase,
            detail=redact(detail, record),
            has_failed=has_failed,
            host=record.host,
            started=record.started,
            workers=len(state.placements),
            keep=record.spec.keep,
            is_detached=last_cell.is_detached(record, owner),
            cell=last_cell.describe(run),
            shortcuts=last_cell.shortcuts(record, owner, run),
            job=state.job,
            seconds_left=max(0, state.ends_at - time.time())
            if state.ends_at and not reason
            else None,
            owner=self._owner_view(owner) if owner else None,
            actions=actions,
            hosts=map_hosts(state, usage),
        )

    def _owner_view(self, owner: Owner) -> OwnerView | None:
        kernel = owner.kernel if owner.kernel in self._kernels else None
        if not owner.notebook:
            return OwnerView("", kernel, None) if kernel else None
        file = self.root / owner.notebook
        is_there = file.is_relative_to(self.root) and file.is_file()
        return OwnerView(file.name, kernel, str(file.relative_to(self.root)) if is_there else None)


def _has_crashed(record: Record) -> bool:
    ending = record.ending()
    return ending is not None and not ending.reason.is_deliberate


def _running_phase(state: State, owner: Owner | None, usage: Mapping[int, Usage]) -> Phase:
    if not state.placements:
        return "queued" if state.is_queued else "starting"
    if owner and not owner.connected and owner.process.is_alive():
        return "starting"
    if any(rank.busy for rank in usage.values()):
        return "busy"
    return "idle" if len(usage) == len(state.placements) else "silent"


def _interrupt(record: Record) -> None:
    # ipyparallel would add a second to every start of the server.
    from hvdnb.jupyter.server.interrupting import interrupt

    interrupt(record)
