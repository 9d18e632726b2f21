"""A placement as text."""

from collections.abc import Sequence

from hvdnb.config.spec import ClusterSpec
from hvdnb.config.values import format_indices, format_table
from hvdnb.placement.layout import Placement


def describe_placements(placements: Sequence[Placement], spec: ClusterSpec) -> str:
    rows = [
        (p.rank, p.host, format_indices(p.cpus), p.numa, p.gpu or "-", p.threads)
        for p in placements
    ]
    text = format_table([("rank", "host", "cores", "NUMA node", "GPU", "threads"), *rows])
    is_pinned = not (spec.no_bind or spec.uses_kubernetes)
    if is_pinned and len({(p.host, *p.cpus) for p in placements}) < len(placements):
        text += "\nThere are more workers than cores, so they share cores and run slower."
    elif any(p.threads > len(p.cpus) for p in placements):
        text += "\nThere are more threads than cores, so the workers run slower."
    return text
