"""How the reason for a cluster's end gets from the process that knows it to the notebook."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hvdnb.errors import ClusterError, EndReason, HvdnbError
from hvdnb.protocol import codec
from hvdnb.system.files import write_privately

# In the cluster's folder. The text has a file of its own, which people can read.
END_FILE, _REASON_FILE = "ended.txt", "end-reason.txt"
# In a host's folder: the text for a worker whose death was not caused by another's.
FIRST_CAUSE_FILE = "killed.txt"
# Starts a line on the MPI launcher's output with which a worker tells its agent why it ends.
LINE_START = "hvdnb-ends: "


@dataclass(frozen=True)
class Ending:
    """Why a cluster ends: a reason for code, and a text for users."""

    reason: EndReason
    text: str

    @classmethod
    def of(cls, error: HvdnbError) -> "Ending":
        reason = error.reason if isinstance(error, ClusterError) else EndReason.FAILED
        return cls(reason, str(error))

    def as_error(self, notebook_advice: str = "") -> ClusterError:
        return ClusterError(self.text, reason=self.reason, notebook_advice=notebook_advice)

    def as_line(self) -> bytes:
        return f"\n{LINE_START}{codec.encode(self)}\n".encode()

    @classmethod
    def from_line(cls, line: str) -> "Ending | None":
        if not line.startswith(LINE_START):
            return None
        return codec.decode(line.removeprefix(LINE_START), cls)

    def write(self, folder: Path) -> None:
        write_privately(folder / _REASON_FILE, self.reason)
        write_privately(folder / END_FILE, self.text)

    @classmethod
    def read(cls, folder: Path) -> "Ending | None":
        try:
            text = (folder / END_FILE).read_text()
        except FileNotFoundError:
            return None
        reason = EndReason.FAILED  # An earlier release wrote only the text.
        with suppress(OSError, ValueError):
            reason = EndReason((folder / _REASON_FILE).read_text())
        return cls(reason, text)


def mpi_start_failure(host: str, words: str) -> str:
    return (
        f"MPI could not start on {host}. {words}\n"
        "Check MPI's network settings, such as FI_PROVIDER or OMPI_MCA_btl, and --interface."
    )
