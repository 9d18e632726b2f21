"""What a kept cluster's recorder needs in order to finish the entry that a kernel has begun."""

from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from hvdnb.client.recording.scribe import Manner
from hvdnb.journal.run import Run
from hvdnb.protocol import codec
from hvdnb.protocol.cluster_folder import KEY_FOLDER
from hvdnb.system.files import write_privately
from hvdnb.system.processes import ProcessId

# With the keys, since it holds secrets and has to go when they do.
_FILE = f"{KEY_FOLDER}/cell.json"


class Handover(Struct, frozen=True):
    """Of the cluster's latest cell."""

    job: str
    journal: str
    run: Run
    manner: Manner
    # The process that writes the entry while it lives. None once it has detached.
    kernel: ProcessId | None

    def write(self, folder: Path) -> None:
        write_privately(folder / _FILE, codec.encode(self))

    @classmethod
    def read(cls, folder: Path) -> "Handover | None":
        with suppress(OSError, ValueError):
            return codec.decode((folder / _FILE).read_text(), cls)
        return None
