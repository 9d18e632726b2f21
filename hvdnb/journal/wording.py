"""A past cell in a few words."""

from collections.abc import Iterable

from hvdnb.config.values import count_of
from hvdnb.journal.run import Run

_MOST_METRICS = 2
_SOURCE_WIDTH = 48


def telling_first(metrics: Iterable[str]) -> list[str]:
    """Validation says more than training, and the loss is the one that every fit has."""
    return sorted(dict.fromkeys(metrics), key=lambda n: (not n.startswith("val_"), "loss" not in n))


def as_number(value: float | None) -> str:
    """The journal is JSON, so it stores both NaN and infinity as None."""
    return "nan/inf" if value is None else f"{value:.4g}"


def main_results(run: Run) -> str:
    if run.trials:
        return count_of(len(run.trials), "trial")
    names = telling_first(run.metrics)[:_MOST_METRICS]
    return ", ".join(f"{name} {as_number(run.metrics[name])}" for name in names)


def gist(source: str) -> str:
    """The first line that is more than an import."""
    lines = [" ".join(line.split()) for line in source.splitlines() if line.strip()]
    telling = [line for line in lines if not line.startswith(("import ", "from "))]
    line = next(iter(telling or lines), "")
    return line if len(line) <= _SOURCE_WIDTH else f"{line[: _SOURCE_WIDTH - 1]}…"
