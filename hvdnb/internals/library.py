"""A library's list of patches and private names, and the check that all are still there."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from hvdnb.errors import SetupError


@dataclass(frozen=True)
class Library:
    """The keys of both tables are a class or a module, and the values its names, between spaces.

    Many private names are read with a default, since not every object has them. Without `check`,
    a renamed one would give wrong results and no error.
    """

    name: str
    # What to do when a name has gone.
    remedy: str
    private_names: Mapping[str, str]
    patches: Mapping[str, str] = field(default_factory=dict)

    def check(self) -> None:
        """Call before the first patch. It makes no objects, so it leaves no names or seeds used."""
        for owner, names in self.private_names.items():
            try:
                found = resolve_name(owner)
            except (ImportError, AttributeError):
                raise self._gone(owner) from None
            unseen = [name for name in names.split() if not hasattr(found, name)]
            code = _code_of(found) if unseen else None
            for name in unseen:
                if code is not None and not re.search(rf"\b{name}\b", code):
                    raise self._gone(f"{name} in {owner}")

    def patch(self, owner: Any, name: str, replacement: Any, may_be_new: bool = False) -> None:
        """The only way in which hvdnb changes a library."""
        if not any(name in names.split() for names in self.patches.values()):
            raise LookupError(f"Add {name} to the patches of {self.name} in hvdnb.internals.")
        if not may_be_new:
            self.original(owner, name)
        setattr(owner, name, replacement)

    def original(self, owner: Any, name: str) -> Any:
        """What is about to be patched."""
        try:
            return getattr(owner, name)
        except AttributeError:
            raise self._gone(f"{name} in {getattr(owner, '__name__', owner)}") from None

    def _gone(self, what: str) -> SetupError:
        return SetupError(
            f"This release of {self.name} no longer has {what}, which hvdnb needs. {self.remedy}"
        )


def _code_of(owner: Any) -> str | None:
    """An instance's attributes show only in the code that sets them, if that is shipped."""
    parts = [*owner.__mro__, owner.__new__] if inspect.isclass(owner) else [owner]
    modules = {inspect.getmodule(part) for part in parts}
    try:
        return "\n".join(
            inspect.getsource(module)
            for module in modules
            if module and getattr(module, "__file__", "").endswith((".py", ".pyc"))
        )
    except OSError:
        return None
