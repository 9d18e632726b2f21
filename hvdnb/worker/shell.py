"""Runs a user's code in the engine's IPython shell, as a notebook would."""

import asyncio
import builtins
import functools
import os
import re
import socket
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from jupyter_client.jsonutil import json_default

from hvdnb.errors import UsageError
from hvdnb.internals.jupyter import IPYTHON
from hvdnb.serialization.import_path import ImportPath
from hvdnb.worker import interrupts, stacks
from hvdnb.worker.context import note, worker
from hvdnb.worker.output import OutputPump
from hvdnb.worker.signal_handlers import SignalHandlers
from hvdnb.worker.synced_files import on_this_host

_IPYTHONS = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|_exit_code|__\w+__")
_WIDGET = "application/vnd.jupyter.widget-view+json"


class _Publisher(DisplayPublisher):
    """Sends displays through the pump, which keeps their order with printed lines."""

    pump: OutputPump

    def publish(self, data: Any, metadata: Any = None, *_: Any, **options: Any) -> None:
        if _WIDGET in data:
            note(
                "a widget that is made in a %%hvd cell shows only as text, since its state stays "
                "on the worker. Make it in a plain cell, and send its value with -i."
            )
        bundle = {
            kind: json_default(value) if isinstance(value, bytes) else value
            for kind, value in data.items()
            if kind != _WIDGET
        }
        content = {"data": bundle, "metadata": metadata, "transient": options.get("transient")}
        self.pump.display("update" if options.get("update") else "display", content)

    def clear_output(self, wait: bool = False) -> None:
        self.pump.display("clear_output", {"wait": wait})


class _ResultHook(DisplayHook):
    """Shows a cell's last value without keeping it in Out, where it would pin memory."""

    show = True
    value: Any = None

    def __call__(self, result: Any = None) -> None:
        self.value = result
        if result is not None and self.show and self.shell:
            data, metadata = self.compute_format_data(result)
            if data:
                self.shell.display_pub.publish(data, metadata)


class Shell:
    """The namespace of the cells, and IPython set up to send its displays to the notebook."""

    def __init__(self, ipython: InteractiveShell, pump: OutputPump) -> None:
        self._ipython = ipython
        self._awaited_cell: asyncio.Future | None = None
        self._shown_errors: list[BaseException] = []
        self._notebook_folder = os.getcwd()
        self._missing_folder: str | None = None
        self._notebook_reloads = False
        self.import_path = ImportPath()
        self._given: dict[str, Any] = {}
        self.namespace = ipython.user_ns
        # While a trial has the namespace: what it held before.
        self._set_aside: dict[str, Any] | None = None
        self._hook = ipython.displayhook = _ResultHook(shell=ipython, cache_size=0)
        ipython.display_trap.hook = self._hook
        publisher = ipython.display_pub = _Publisher(shell=ipython)
        publisher.pump = pump
        ipython.set_hook("show_in_pager", _print_page, 0)
        for name in ("showtraceback", "showsyntaxerror", "showindentationerror"):
            IPYTHON.patch(ipython, name, self._keep_error)
        IPYTHON.patch(ipython, "ask_exit", _refuse_exit)
        # IPython would answer `sys.exit()` with the advice to call `exit`.
        warnings.filterwarnings("ignore", "To exit: use")
        self.signal_handlers = SignalHandlers(self._interrupt)

    def define(self, names: dict[str, Any]) -> None:
        """As built-ins too, so that functions sent from the notebook see them."""
        vars(builtins).update(names)
        self.namespace.update(names)
        self._given = dict(self.namespace)

    def variables(self) -> dict[str, Any]:
        """What cells and pushes have defined, but not trials."""
        return {
            name: value
            for name, value in list((self._set_aside or self.namespace).items())
            if isinstance(name, str)
            and not _IPYTHONS.fullmatch(name)
            and not (name in self._given and self._given[name] is value)
        }

    @contextmanager
    def scratch(self, names: Mapping[str, Any]) -> Iterator[None]:
        """The block sees these names too, and all that it assigns is undone."""
        before = self._set_aside = dict(self.namespace)
        self.namespace.update(names)
        try:
            yield
        finally:
            for name in self.namespace.keys() - before.keys():
                del self.namespace[name]
            self.namespace.update(before)
            self._set_aside = None

    def python_of(self, source: str) -> str:
        return self._ipython.transform_cell(source)

    def prepare_function(self, function: Any) -> None:
        """One that came by value has a bare scope. There it finds the cells' variables."""
        scope = getattr(function, "__globals__", {"__spec__": None})
        if "__spec__" not in scope:
            scope.update(self.namespace | scope)
            if census := worker().census:
                census.expect_call(function)

    def names_starting_with(self, text: str) -> list[str]:
        """Variables, or after a dot attributes. Private ones only when they are asked for."""
        owner, dot, start = text.rpartition(".")
        names = [name for name in list(self.namespace) if name not in self._ipython.user_ns_hidden]
        if dot:
            first, *attributes = owner.split(".")
            try:
                names = dir(functools.reduce(getattr, attributes, self.namespace[first]))
            except Exception:
                return []
        wanted = (name for name in names if name.startswith(start) and (start or name[0] != "_"))
        return sorted(f"{owner}{dot}{name}" for name in wanted)

    def follow_notebook(self, folder: str, import_path: list[str], reloads: bool) -> None:
        if worker().spec.sync:
            folder, import_path = on_this_host(folder), list(map(on_this_host, import_path))
        self._follow_folder(folder)
        self.import_path.follow(import_path)
        if reloads != self._notebook_reloads:
            self._notebook_reloads = reloads
            if "autoreload" not in self._ipython.magics_manager.magics["line"]:
                self._ipython.run_line_magic("load_ext", "autoreload")
            self._ipython.run_line_magic("autoreload", "2" if reloads else "0")

    def _follow_folder(self, folder: str) -> None:
        is_first_cell, was_missing = self._missing_folder is None, folder == self._missing_folder
        self._missing_folder = ""
        if folder == self._notebook_folder:
            return
        try:
            os.chdir(folder)
            self._notebook_folder = folder
        except OSError:
            self._missing_folder = folder
            # The start has said it for the first cell, and --sync is about to make the folder.
            if folder and not (is_first_cell or was_missing or worker().spec.sync):
                host = socket.gethostname()
                note(f"{host} has no folder {folder}, so its workers stay where they were.")

    async def run_cell(self, source: str, name: str, show: bool) -> Any:
        """Returns the last expression's value, or raises what the cell raised."""
        ipython = self._ipython
        code = ipython.transform_cell(source)
        filename = ipython.compile.get_code_name(source, code, ipython.execution_count)
        stacks.CELL_NAMES[filename] = name
        for line in re.findall(r"\bimport .*", code):
            worker().dotted_names.update(re.findall(r"\w+(?:\.\w+)+", line))
        self._hook.show = show and not _ends_in_semicolon(code)
        self._shown_errors.clear()
        cell = asyncio.ensure_future(self._execute(source, code))
        self._awaited_cell = (
            cell if ipython.should_run_async(source, transformed_cell=code) else None
        )
        await asyncio.wait([cell])
        self._awaited_cell = None
        result = cell.result()
        ipython.events.trigger("post_execute")  # This draws matplotlib's figures.
        ipython.events.trigger("post_run_cell", result)
        value, self._hook.value = self._hook.value, None
        ipython.last_execution_result = None
        # Magics such as %run show an error and swallow it; the other ranks must still be freed.
        error = result.error_before_exec or result.error_in_exec
        error = error or next(iter(self._shown_errors), None)
        self._shown_errors.clear()
        if isinstance(error, asyncio.CancelledError):
            raise KeyboardInterrupt
        if error:
            raise error
        return value

    async def _execute(self, source: str, code: str) -> Any:
        own = os.getpid()
        result = await self._ipython.run_cell_async(source, transformed_cell=code)
        if os.getpid() != own:  # A child from `os.fork`, which must not go on as a second worker.
            _end_child(result.error_in_exec)
        return result

    def _keep_error(self, exc_tuple: Any = None, *_: Any, **__: Any) -> None:
        error = exc_tuple[1] if isinstance(exc_tuple, tuple) else sys.exception()
        if error:
            self._shown_errors.append(error)

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        interrupts.raise_in_user_code(frame)
        if (cell := self._awaited_cell) and not interrupts.is_uninterruptible(frame):
            cell.get_loop().call_soon_threadsafe(cell.cancel)


def _end_child(error: BaseException | None) -> None:
    status = error.code if isinstance(error, SystemExit) else error
    if status is not None and not isinstance(status, int):
        print(status, file=sys.__stderr__, flush=True)
        status = 1
    os._exit(status or 0)


def _ends_in_semicolon(code: str) -> bool:
    with suppress(Exception):  # Code that cannot be read fails with a better message when run.
        return ";" in code and bool(DisplayHook.semicolon_at_end_of_expression(code))
    return False


def _refuse_exit() -> None:
    raise UsageError(
        "exit() and quit() would end the workers with their variables. To leave a cell early, "
        "raise an error. %hvd stop ends the workers."
    )


def _print_page(_shell: Any, data: Any, *_: Any, **__: Any) -> None:
    print(data["text/plain"] if isinstance(data, dict) else data)
