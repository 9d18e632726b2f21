"""The rescued variables of one cluster, in its private folder.

rescue/contents.json   the format's version, and what each rank has packed
rescue/NAME            a pickle or an array's memory, once for all ranks that hold it
"""

import mmap
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from hvdnb.errors import UsageError
from hvdnb.protocol import codec
from hvdnb.protocol.cluster_folder import RESCUE_FOLDER
from hvdnb.protocol.rescue import Part, Saved
from hvdnb.system.files import write_privately

FORMAT = 1


@dataclass
class Contents:
    """All but the data."""

    size: int
    ranks: dict[int, Saved] = field(default_factory=dict)
    # Why a rank that was alive has given nothing.
    failures: dict[int, str] = field(default_factory=dict)
    # The variables that were packed, but could not be stored, with the reasons.
    left_out: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT

    def obstacle(self) -> str:
        """Why this is less than the workers could have given, if it is."""
        for rank, failure in self.failures.items():
            return f"The variables of rank {rank} could not be saved: {failure}."
        for name, problem in self.left_out.items():
            return f"{name} could not be saved: {problem}."
        return ""


class Store:
    """It holds a rescue once `finish` has been called."""

    def __init__(self, cluster_folder: Path) -> None:
        self.folder = cluster_folder / RESCUE_FOLDER
        self._contents = self.folder / "contents.json"

    def exists(self) -> bool:
        return self._contents.exists()

    def begin(self) -> None:
        self.remove()
        self.folder.mkdir(mode=0o700)

    def path_of(self, part: Part) -> Path:
        return self.folder / part.name

    def finish(self, contents: Contents) -> None:
        write_privately(self._contents, codec.encode(contents))

    def contents(self) -> Contents:
        try:
            contents: Contents = codec.decode(self._contents.read_text(), Contents)
            if contents.format != FORMAT:
                raise ValueError("a later release of hvdnb has written them")
        except (OSError, ValueError) as error:
            raise UsageError(
                f"The rescued variables in {self.folder} cannot be read ({error}). "
                "%hvd restart gives workers without them."
            ) from None
        return contents

    def read(self, part: Part) -> memoryview:
        """Without taking the notebook's memory."""
        with self.path_of(part).open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), part.size, access=mmap.ACCESS_COPY))

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
