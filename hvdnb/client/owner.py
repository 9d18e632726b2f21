"""Which process drives a cluster, noted in its folder for the sidebar."""

import json
import os
import re
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from weakref import WeakSet

from hvdnb.client.registry import Record
from hvdnb.system.files import write_privately
from hvdnb.system.processes import ProcessId

FORMAT = 1
_FILE = "owner.json"
# Every `Cluster` of this process, for a restart that the sidebar asks of it.
clusters: WeakSet[Any] = WeakSet()


@dataclass(frozen=True)
class Owner:
    """The process that drives a cluster, and its notebook if it has one."""

    process: ProcessId
    # Jupyter's id of the kernel, and the notebook's path at the kernel's start.
    kernel: str | None
    notebook: str | None
    folder: str | None
    # False while it waits for the workers to come up.
    connected: bool

    @classmethod
    def this_process(cls, connected: bool) -> "Owner":
        folder = None
        with suppress(FileNotFoundError):
            folder = os.getcwd()
        notebook = os.environ.get("JPY_SESSION_NAME") or None
        return cls(ProcessId.of(os.getpid()), _kernel_id(), notebook, folder, connected)

    @classmethod
    def read(cls, record: Record) -> "Owner | None":
        with suppress(OSError, ValueError, LookupError, TypeError):
            fields = json.loads((record.folder / _FILE).read_text())
            if fields["format"] == FORMAT:
                names = (
                    fields[key] and str(fields[key]) for key in ("kernel", "notebook", "folder")
                )
                kernel, notebook, folder = names
                process = ProcessId(*fields["process"])
                return cls(process, kernel, notebook, folder, bool(fields["connected"]))
        return None


def note_start(record: Record, connected: bool) -> None:
    owner = Owner.this_process(connected)
    with suppress(OSError):  # The workers do not need it.
        write_privately(record.folder / _FILE, json.dumps({"format": FORMAT, **asdict(owner)}))


def note_attach(record: Record) -> None:
    """A notebook takes a kept cluster over. Any other stays with the kernel that it ends with."""
    if record.spec.keep and _kernel_id():
        note_start(record, connected=True)


def _kernel_id() -> str | None:
    module = sys.modules.get("ipykernel.kernelapp")
    if not (module and module.IPKernelApp.initialized()):
        return None
    file = Path(module.IPKernelApp.instance().connection_file)
    match = re.fullmatch(r"kernel-(.+)\.json", file.name)
    return match[1] if match else None
