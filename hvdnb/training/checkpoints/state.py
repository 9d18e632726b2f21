"""Where a fit stands, and how that is written in a checkpoint."""

from dataclasses import dataclass, field, fields
from typing import Any

from hvdnb.training.data.feeds import Position


@dataclass
class FitState:
    """All that the training loop needs to go on from a step."""

    seed: int
    workers: int
    epoch: int
    step_in_epoch: int = 0
    total_steps: int = 0
    position: Position = field(default_factory=Position)
    stopped_early: bool = False
    # The rate that a warm-up leads to.
    full_rate: float | None = None
    # What the finished steps of this epoch have added to the metrics.
    metrics: list[Any] | None = None
    history: dict[str, list[Any]] = field(default_factory=dict)
    history_epochs: list[int] = field(default_factory=list)
    # The logs of an epoch whose steps are done, and whose validation was interrupted.
    unvalidated_logs: dict[str, Any] | None = None


def from_saved(saved: dict[str, Any]) -> FitState:
    """Passes over the fields that a later hvdnb has added."""
    known = {each.name: saved[each.name] for each in fields(FitState) if each.name in saved}
    known["position"] = Position(**saved["position"])
    return FitState(**known)


def place_of(state: FitState) -> str:
    if state.step_in_epoch:
        return f"step {state.step_in_epoch} of epoch {state.epoch + 1}"
    return f"epoch {state.epoch}"
