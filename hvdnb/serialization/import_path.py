"""Carries the notebook's `sys.path` to a worker, in its order."""

import site
import sys
import sysconfig
from collections import Counter
from pathlib import Path

# These stand for the entries of whichever environment reads them.
_STANDARD_LIBRARY, _PACKAGES = "<standard library>", "<packages>"


def describe(has_own_packages: bool) -> list[str]:
    """Workers with an environment of their own must not find the notebook's packages."""
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    if not has_own_packages:
        return entries
    return list(dict.fromkeys(_stand_in(entry) or entry for entry in entries))


def _stand_in(entry: str) -> str | None:
    if any(map(Path(entry).is_relative_to, (*site.getsitepackages(), site.getusersitepackages()))):
        return _PACKAGES
    return _STANDARD_LIBRARY if Path(entry).is_relative_to(sysconfig.get_path("stdlib")) else None


class ImportPath:
    """A worker's `sys.path`: the notebook's, with the worker's own entries where it put them."""

    def __init__(self) -> None:
        self._installed = {
            stand_in: [entry for entry in sys.path if _stand_in(entry) == stand_in]
            for stand_in in (_STANDARD_LIBRARY, _PACKAGES)
        }
        self._followed: list[str] = []

    def own_entries(self) -> list[str]:
        """Those that are not the notebook's."""
        return [entry for entry in sys.path if self._followed and entry not in self._followed]

    def follow(self, described: list[str]) -> None:
        wanted = [own for entry in described for own in self._installed.get(entry, [entry])]
        if wanted == self._followed and all(entry in sys.path for entry in wanted):
            return
        notebooks = Counter(self._followed or wanted)
        merged, position = list(wanted), len(wanted)
        # From the end, so that each of the worker's entries stays before what it was before.
        for entry in reversed(sys.path):
            if notebooks[entry] == 0:
                merged.insert(position, entry)
                continue
            notebooks[entry] -= 1
            if entry in merged:
                position = merged.index(entry)
        sys.path[:], self._followed = merged, wanted
