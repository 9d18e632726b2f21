"""How much of its cores, memory and GPU each rank uses. Measured from outside, at no cost to it."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from hvdnb.placement.gpus import gpu_load
from hvdnb.placement.layout import Placement
from hvdnb.protocol.rank_files import RankFiles

# A shorter span gives noise, and several readers may ask at once.
_SPAN_SECONDS = 0.5


@dataclass(frozen=True)
class Usage:
    """What one rank uses at a moment."""

    rank: int
    # Whether it is in a job.
    busy: bool
    # In cores; None at the first reading.
    cpu: float | None
    memory: int
    # From 0 to 1, and bytes. These are of the whole device.
    gpu: float | None
    gpu_memory: int | None


class Meter:
    """Reads the usage of one host's ranks."""

    def __init__(self, folder: Path, placements: Iterable[Placement]) -> None:
        self._ranks = [(placement, RankFiles(folder, placement.rank)) for placement in placements]
        self._read_at = 0.0
        self._cpu_seconds: dict[int, float] = {}
        self._readings: list[Usage] = []

    def read(self) -> list[Usage]:
        """Ranks that have not started, or have ended, are left out."""
        if (span := time.monotonic() - self._read_at) >= _SPAN_SECONDS:
            self._read_at, self._readings = time.monotonic(), []
            for placement, files in self._ranks:
                with suppress(psutil.Error, OSError):
                    self._readings.append(self._measure(placement, files, span))
        return self._readings

    def _measure(self, placement: Placement, files: RankFiles, span: float) -> Usage:
        process = psutil.Process(files.process().pid)
        before, now = self._cpu_seconds.get(placement.rank), sum(process.cpu_times()[:2])
        self._cpu_seconds[placement.rank] = now
        cpu = None if before is None else (now - before) / span
        load = gpu_load(placement.gpu.split(",")[0]) if placement.gpu else (None, None)
        return Usage(placement.rank, files.is_busy(), cpu, process.memory_info().rss, *load)
