"""Runs the measurements on a cluster, and shows their results."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, dataclass, field
from typing import Any

from hvdnb.client.cluster import Cluster
from hvdnb.config.values import format_size, format_table
from hvdnb.placement.layout import Placement
from hvdnb.tools.bench.workload import Accuracy, Speed, Transfer, Workload

JSON_VERSION = 1


@dataclass
class Results:
    """All that one run of `hvdnb bench` has measured."""

    workload: Workload
    workers: list[Placement]
    training: Speed | None = None
    inference: Speed | None = None
    accuracy: Accuracy | None = None
    allreduce: list[Transfer] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return {"version": JSON_VERSION, **asdict(self)}

    def as_text(self) -> str:
        sections = [self._speeds(), self._accuracy(), self._transfers()]
        return "\n\n".join(filter(None, sections))

    def _speeds(self) -> str:
        speeds = {"training": self.training, "inference": self.inference}
        rows = [
            (
                name,
                f"{speed.images_per_second:,.1f}",
                f"{speed.images_per_second / len(self.workers):,.1f}",
                f"{1000 * speed.step_seconds:,.2f}",
                speed.steps,
            )
            for name, speed in speeds.items()
            if speed
        ]
        header = ("", "images/s", "per worker", "ms a step", "steps timed")
        return f"{describe(self.workload)}\n{format_table([header, *rows])}" if rows else ""

    def _accuracy(self) -> str:
        if (found := self.accuracy) is None:
            return ""
        is_trained = self.workload.epochs or self.workload.weights
        text = f"top-1 {found.top_1:.4f}, top-5 {found.top_5:.4f} on the {found.split} data"
        return text if is_trained else f"{text} (hardly trained: add --epochs N or --weights FILE)"

    def _transfers(self) -> str:
        rows = [
            (format_size(t.bytes), f"{1000 * t.seconds:,.3f}", f"{t.bytes_per_second / 1e6:,.2f}")
            for t in self.allreduce
        ]
        return format_table([("allreduce", "ms", "MB/s"), *rows]) if rows else ""


def describe(workload: Workload) -> str:
    shape = "x".join(map(str, workload.image_shape))
    return (
        f"{workload.model}, batch {workload.batch_size} per worker, {shape}, "
        f"{workload.data or 'synthetic data'}"
    )


def say(text: str) -> None:
    print(f"hvdnb: {text}", file=sys.stderr, flush=True)


@contextmanager
def started(options: dict[str, Any]) -> Iterator[Cluster]:
    """Standard output is kept for the results."""
    with redirect_stdout(sys.stderr), Cluster(**options) as cluster:
        yield cluster


def prepare(cluster: Cluster, workload: Workload) -> None:
    """Defines `workload` and the module `on_workers` there."""
    module = "on_torch_workers" if cluster._spec.framework == "torch" else "on_workers"
    cluster.push(workload=workload)
    cluster.run(f"from hvdnb.tools.bench import {module} as on_workers")


def measure(cluster: Cluster, workload: Workload, parts: Sequence[str]) -> Results:
    results = Results(workload, cluster._placements)
    prepare(cluster, workload)
    if model_parts := [part for part in ("training", "inference") if part in parts]:
        cluster.run("bench = on_workers.Bench(workload)")
        if workload.data:
            model_parts.append("accuracy")
    for part in model_parts:
        say(f"measuring {part}")
        setattr(results, part, cluster.run(f"bench.{part}()")[0])
    if "allreduce" in parts:
        say("measuring allreduce")
        results.allreduce = cluster.run("on_workers.allreduce()")[0]
    return results
