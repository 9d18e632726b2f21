"""What the coordinator tells notebooks, through files in the cluster's folder."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hvdnb.placement.layout import Placement
from hvdnb.protocol.cluster_folder import KEY_FOLDER, write_privately

# Why the cluster ended, as a sentence.
END_FILE = "ended.txt"
TICKET_FILE = f"{KEY_FOLDER}/security/keeper.json"
ENGINE_FILE = f"{KEY_FOLDER}/security/ipcontroller-engine.json"
_STATE_FILE = "state.json"


@dataclass
class State:
    # What a start is waiting for.
    stage: str = ""
    # Empty until the hosts have answered.
    placements: list[Placement] = field(default_factory=list)
    # By host: the fields of its `Topology`.
    topologies: dict[str, dict[str, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    network: str | None = None
    # The scheduler's job, and the Unix time of its limit.
    job: str | None = None
    ends_at: float | None = None

    @classmethod
    def read(cls, folder: Path) -> "State":
        with suppress(OSError, ValueError, TypeError, KeyError):
            fields = json.loads((folder / _STATE_FILE).read_text())
            return cls(**fields | {"placements": [Placement(**p) for p in fields["placements"]]})
        return cls()

    def write(self, folder: Path) -> None:
        write_privately(folder / _STATE_FILE, json.dumps(asdict(self)))
