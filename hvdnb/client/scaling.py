"""Runs one cell on clusters of several sizes, and compares their speeds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from hvdnb.client.cluster import Cluster
from hvdnb.client.job import Job
from hvdnb.config.spec import ClusterSpec
from hvdnb.config.values import format_table
from hvdnb.placement.layout import Placement


@dataclass(frozen=True)
class Run:
    """One size's measurement."""

    workers: int
    seconds: float
    # Of the cell's longest fit, evaluate, predict or loop, if that counts samples.
    samples_per_second: float | None
    shares_cores: bool


@dataclass(frozen=True)
class Study:
    """The same work at several numbers of workers."""

    # The smallest first.
    runs: list[Run]
    threads: int

    @property
    def counts_samples(self) -> bool:
        return all(run.samples_per_second for run in self.runs)

    def speed(self, run: Run) -> float:
        """Samples a second or, where a run has none, cells a second."""
        return (self.counts_samples and run.samples_per_second) or 1 / run.seconds

    def speedup(self, run: Run) -> float:
        return self.speed(run) / self.speed(self.runs[0])

    def efficiency(self, run: Run) -> float:
        return self.speedup(run) * self.runs[0].workers / run.workers

    def as_text(self) -> str:
        rows = [
            (
                run.workers,
                f"{run.seconds:.1f}",
                f"{run.samples_per_second:,.0f}" if run.samples_per_second else "-",
                f"{self.speedup(run):.2f}",
                f"{self.efficiency(run):.0%}",
            )
            for run in self.runs
        ]
        header = ("workers", "seconds", "samples/s", "speed-up", "efficiency")
        lines = [
            format_table([header, *rows]),
            f"Threads per worker, at each size: {self.threads}.",
        ]
        if not self.counts_samples:
            lines.append(
                "Not every run had a fit, evaluate or predict long enough to time, so the "
                "speed-up is that of the whole cell."
            )
        if crowded := [str(run.workers) for run in self.runs if run.shares_cores]:
            lines.append(f"At {', '.join(crowded)} workers there are more workers than cores.")
        return "\n".join(lines)


def study(spec: ClusterSpec, sizes: Sequence[int], run_cell: Callable[[Cluster], Job]) -> Study:
    """The largest size runs first, and decides what a worker gets at all the others."""
    options = asdict(spec) | {"per_socket": None, "name": None, "keep": False}
    runs: list[Run] = []
    largest: list[Placement] = []
    for size in sorted(sizes, reverse=True):
        cluster = Cluster(**options | _resized(spec, size, largest))
        try:
            job = run_cell(cluster)
            placements = cluster._placements
        finally:
            cluster.stop()
        largest = largest or placements
        longest = max(job.tasks.values(), key=lambda task: task.lead.seconds, default=None)
        places = {(each.host, *each.cpus) for each in placements}
        is_crowded = not spec.no_bind and len(places) < size
        runs.append(
            Run(size, job.seconds, longest.samples_per_second if longest else None, is_crowded)
        )
    return Study(runs[::-1], min(each.threads for each in largest))


def _resized(spec: ClusterSpec, size: int, largest: list[Placement]) -> dict[str, Any]:
    options: dict[str, Any] = {"workers": size}
    if spec.gpus and size == 1:  # A single worker would take them all.
        options["gpus"] = spec.gpus[:1]
    per_node = spec.per_node
    if largest:
        options["threads"] = min(each.threads for each in largest)
        per_node = 1 + max(each.local_rank for each in largest)
        if spec.hosts and not all(host.slots for host in spec.hosts):
            options["per_node"] = per_node
    if spec.nodes:
        options["nodes"] = min(spec.nodes, math.ceil(size / (per_node or 1)))
    return options
