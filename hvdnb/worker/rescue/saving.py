"""Packs a worker's variables on a thread of its own, and holds them until they are fetched."""

import functools
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import xxhash

from hvdnb import serialization
from hvdnb.errors import UsageError
from hvdnb.protocol.rescue import Packing, Part, Saved, Variable
from hvdnb.system.logs import log
from hvdnb.worker.context import Worker, worker
from hvdnb.worker.rescue import halting
from hvdnb.worker.rescue.digests import Survey
from hvdnb.worker.rescue.packing import Packer
from hvdnb.worker.shell import Shell


class Saving:
    """With `halts`, the worker's job is brought to rest first, and cannot go on."""

    def __init__(self, worker: Worker, shell: Shell, halts: bool) -> None:
        self._worker, self._shell, self._halts = worker, shell, halts
        self._objects = worker.backend.objects
        self._groups: list[list[Part]] = []
        self.parts: dict[str, memoryview] = {}
        self.state = Packing(0)
        threading.Thread(target=self._run, name="hvdnb-rescue", daemon=True).start()

    def _run(self) -> None:
        try:
            self.state.saved = self._save()
        except BaseException as error:
            log.error("the rescue failed:\n%s", traceback.format_exc())
            self.state.failure = f"{type(error).__name__}: {error}"

    def _advance(self) -> None:
        self.state.steps += 1

    def _save(self) -> Saved:
        worker, remarks = self._worker, []
        if self._halts:
            halting.halt(worker.supervisor, self._advance)
            remarks = self._objects.settle()
        packer, variables = Packer(self._shell.namespace, self._objects), {}
        for name, value in self._shell.variables().items():
            variables[name] = self._describe(name, value)
            try:
                packer.add(name, value)
            except UsageError as error:
                variables[name].problem = _cause_of(error)
            self._advance()
        for names, parts in packer.take_groups():
            group = None if isinstance(parts, UsageError) else self._keep(parts)
            for name in names:
                variables[name].group = group
                variables[name].problem = _cause_of(parts) if isinstance(parts, UsageError) else ""
            self._advance()
        census = worker.census.tables if worker.census else []
        in_use = []
        if worker.census:
            now = self._shell.variables()
            in_use = [name for name in worker.census.in_use() if _may_be_changed(now.get(name))]
        settings = None
        try:
            settings = self._keep(packer.pack({"settings": self._settings(packer)}))
        except UsageError as error:
            remarks.append(f"LOST: the framework's global settings: {_cause_of(error)}.")
        lost = {name: why for name, why in worker.lost.items() if name not in variables}
        return Saved(variables, self._groups, settings, census, lost, remarks, in_use)

    def _describe(self, name: str, value: Any) -> Variable:
        survey = Survey(value, self._objects)
        was_training = self._halts and self._worker.supervisor.has_communicated()
        in_training = tuple(was_training and each.is_replica for _, each in survey.trainables)
        is_in_training = in_training == (True,) and survey.trainables[0][0] is value
        return Variable(
            kind=type(value).__name__,
            digest=survey.digest,
            in_training=in_training,
            steps=max((each.steps for _, each in survey.trainables), default=0),
            is_replica=isinstance(value, ModuleType) or is_in_training,
            is_scattered=name in self._worker.scattered,
        )

    def _keep(self, parts: list[memoryview]) -> int:
        names = [xxhash.xxh3_128_hexdigest(part) for part in parts]
        self.parts.update(zip(names, parts, strict=True))
        self._groups.append([Part(name, self.parts[name].nbytes) for name in names])
        return len(self._groups) - 1

    def _settings(self, packer: Packer) -> list[Callable[[], None]]:
        shell = self._shell
        modules = sorted(name for name in self._worker.dotted_names if name in sys.modules)
        imports = functools.partial(_set_up_imports, shell.import_path.own_entries(), modules)
        if not (own := self._objects.settings()):
            return [imports]
        parts = [bytes(part) for part in packer.pack({"settings": own})]
        return [imports, functools.partial(_set_up_framework, self._worker.spec.framework, parts)]


def _may_be_changed(value: Any) -> bool:
    return not isinstance(value, ModuleType | FunctionType | type)


def _set_up_framework(framework: str, parts: list[bytes]) -> None:
    """Another start line may have chosen another one."""
    if worker().spec.framework == framework:
        serialization.unpack(parts)["settings"]()


def _set_up_imports(folders: list[str], modules: list[str]) -> None:
    """`import a.b` binds only `a`, which need not load `a.b`."""
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    worker().dotted_names.update(modules)
    for name in modules:
        with suppress(Exception):  # A variable that needs it fails with the reason.
            import_module(name)


def _cause_of(error: UsageError) -> str:
    """Without the advice, which is for a push or a pull."""
    cause: BaseException = error
    while isinstance(cause, UsageError) and cause.__context__:
        cause = cause.__context__
    return f"it cannot be pickled ({str(cause).partition('. ')[0].rstrip('.')})"
