"""Picks the launcher for a set of options."""

from pathlib import Path
from pkgutil import resolve_name

from hvdnb.config.spec import ClusterSpec
from hvdnb.launchers.base import Launcher
from hvdnb.launchers.table import LAUNCHERS


def choose_launcher(spec: ClusterSpec, folder: Path) -> Launcher:
    """A job around this process is used if the options allow it. Nothing is run yet."""
    kinds: list[type[Launcher]] = [
        resolve_name(f"hvdnb.launchers.{LAUNCHERS[name].launcher}")
        for name in spec.possible_launchers()
    ]
    for kind in kinds:
        if launcher := kind.in_surrounding_job(spec, folder):
            return launcher
    return kinds[0](spec, folder)
