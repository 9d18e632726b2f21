"""`%%hvd --background -o`, whose values arrive after other cells have run."""

import sys
from collections.abc import Sequence
from typing import Any

from hvdnb.serialization.variables import last_name


class LateOutputs:
    """Binds the pulled values, except over what the notebook has assigned in the meantime."""

    def __init__(self, namespace: dict[str, Any], names: Sequence[str]) -> None:
        self._namespace = namespace
        self._names = [last_name(name) for name in names]
        self._before: dict[str, Any] = {}

    def remember(self) -> None:
        """What the names hold now may be replaced."""
        namespace = self._namespace
        self._before = {name: namespace[name] for name in self._names if name in namespace}

    def bind(self, values: dict[str, Any]) -> None:
        for pulled, value in values.items():
            name = last_name(pulled)
            if name not in self._namespace:
                self._namespace[name] = value
            elif name in self._before and self._before[name] is self._namespace[name]:
                # A change in place, or the same object assigned again, cannot be seen.
                self._namespace[name] = value
                print(f"hvdnb: {name} now has the background cell's value.", file=sys.stderr)
            else:
                print(
                    f"hvdnb: {name} was assigned after the background cell began, and keeps that "
                    f"value. `%hvd pull {pulled}` fetches the workers' one.",
                    file=sys.stderr,
                )
        self._before = {}
