"""Saving a fit to a folder, and resuming it from there."""

from hvdnb.training.checkpoints.manager import Checkpoints
from hvdnb.training.checkpoints.settings import Arguments
from hvdnb.training.checkpoints.state import FitState

__all__ = ["Arguments", "Checkpoints", "FitState"]
