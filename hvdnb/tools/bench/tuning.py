"""Searches for the fastest start options, one option at a time."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import CellError, ClusterError, UsageError
from hvdnb.placement.layout import Placement
from hvdnb.placement.topology import Topology

Options = dict[str, Any]
# A change has to win by more than runs usually differ.
MARGIN = 1.03
_FUSION_THRESHOLDS = {"cpu": ("4MB", "64MB"), "gpu": ("16MB", "256MB")}


@dataclass(frozen=True)
class TuningResult:
    """What one layout has reached."""

    images_per_second: float
    workers: list[Placement]
    # Of the first host.
    topology: Topology


@dataclass(frozen=True)
class TuningTrial:
    """A set of start options, and how it did."""

    # Added to the user's own options.
    options: Options
    outcome: TuningResult | None
    failure: str = ""


def search(
    spec: ClusterSpec, measure: Callable[[Options], TuningResult], trains: bool
) -> tuple[list[TuningTrial], Options]:
    """All trials, and the best one's options. What `spec` sets is left as it is."""
    chosen: Options = {}
    best = measure(chosen)
    trials = [TuningTrial(chosen, best)]
    searches = [_layouts, _threads, _fusion_thresholds] if trains else [_layouts, _threads]
    for candidates in searches:
        settled = chosen
        for change in candidates(spec, best):
            options = settled | change
            try:
                outcome = measure(options)
            except (CellError, ClusterError, UsageError) as error:
                # More of the same, such as workers without memory, would fail too.
                trials.append(TuningTrial(options, None, str(error).strip().splitlines()[0]))
                break
            trials.append(TuningTrial(options, outcome))
            if outcome.images_per_second > MARGIN * best.images_per_second:
                best, chosen = outcome, options
    if chosen:  # The first trial may have been slow by chance.
        trials.append(TuningTrial({}, again := measure({})))
        if best.images_per_second < MARGIN * again.images_per_second:
            chosen = {}
    return trials, chosen


def _layouts(spec: ClusterSpec, best: TuningResult) -> Iterator[Options]:
    has_slots = any(host.slots for host in spec.hosts or ())
    if has_slots or spec.given("workers", "per_node", "per_socket") or best.workers[0].gpu:
        return
    cores = [c for c in best.topology.cores if not spec.cpus or set(c.cpus) & set(spec.cpus)]
    sockets = Counter(core.socket for core in cores)
    usable = min(*sockets.values(), (best.topology.quota or len(cores)) // len(sockets))
    on_first_host = sum(worker.host == best.workers[0].host for worker in best.workers)
    for count in (1, 2, 4, 8, 16):
        if count <= usable and count * len(sockets) != on_first_host:
            yield {"per_socket": str(count)}


def _threads(spec: ClusterSpec, best: TuningResult) -> Iterator[Options]:
    worker = best.workers[0]
    if not (spec.threads or spec.no_bind):
        if worker.threads > 2:  # A thread less leaves time for Horovod and the input pipeline.
            yield {"threads": str(worker.threads - 1)}
        if len(worker.cpus) == 2 * worker.threads:
            yield {"threads": str(len(worker.cpus))}
    if not spec.inter_threads:
        yield {"inter_threads": "1" if worker.threads > 1 else "2"}


def _fusion_thresholds(spec: ClusterSpec, best: TuningResult) -> Iterator[Options]:
    if spec.uses_horovod and spec.fusion_threshold is None and len(best.workers) > 1:
        for size in _FUSION_THRESHOLDS["gpu" if best.workers[0].gpu else "cpu"]:
            yield {"fusion_threshold": size}
