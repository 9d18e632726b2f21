"""Which cores and GPUs other clusters on this host use, whoever started them.

A claim is the name of an abstract Unix socket: all users see it, it needs no shared folder, and
it goes with its process. Claims only steer placement; they keep nobody out.
"""

import os
import re
import socket
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hvdnb.placement.gpus import uuid_of
from hvdnb.placement.layout import Placement
from hvdnb.placement.topology import Topology

_TURN_SECONDS = 3.0
_CPUS_PER_NAME = 12  # A name holds 107 bytes.


def with_claims(topology: Topology) -> Topology:
    claims: Counter[str] = Counter()
    with suppress(OSError):
        table = Path("/proc/net/unix").read_text(errors="replace")
        for kind, entries in re.findall(r"@hvdnb/\w+/(cpu|gpu)/(\S+)", table):
            claims.update(f"{kind} {entry}" for entry in entries.split(","))
    cores = (replace(c, claims=max(claims[f"cpu {n}"] for n in c.cpus)) for c in topology.cores)
    gpus = (replace(gpu, claims=claims[f"gpu {uuid_of(gpu.entry)}"]) for gpu in topology.gpus)
    return replace(topology, cores=tuple(cores), gpus=tuple(gpus))


class Claims:
    """This cluster's claims on one host."""

    def __init__(self) -> None:
        """Waits for its turn, so that clusters which start together see each other."""
        self._held: list[socket.socket] = []
        give_up_at = time.monotonic() + _TURN_SECONDS
        while not (turn := _hold("turn")) and time.monotonic() < give_up_at:
            time.sleep(0.02)
        self._turn = turn

    def take(self, placements: Iterable[Placement], pinned: bool) -> None:
        placements = list(placements)
        cpus = [str(cpu) for cpu in {cpu for p in placements for cpu in p.cpus} if pinned]
        starts = range(0, len(cpus), _CPUS_PER_NAME)
        names = [f"cpu/{','.join(cpus[i : i + _CPUS_PER_NAME])}" for i in starts]
        entries = [entry for p in placements if p.gpu for entry in p.gpu.split(",")]
        # A name can be held once, and workers may share a card.
        names += [f"gpu/{uuid_of(entry)}" for entry in dict.fromkeys(entries)]
        owner = os.urandom(4).hex()
        self._held += filter(None, (_hold(f"{owner}/{name}") for name in names))
        if self._turn:
            self._turn.close()

    def release(self) -> None:
        for holder in filter(None, [self._turn, *self._held]):
            holder.close()


def _hold(name: str) -> socket.socket | None:
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0hvdnb/{name}")
    except OSError:
        holder.close()
        return None
    return holder
