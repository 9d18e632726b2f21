"""The values behind the names that a transfer lists, such as `x` or `gan.generator`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hvdnb.errors import UsageError, suggestion


def last_name(name: str) -> str:
    """What a pulled value is bound to."""
    return name.rpartition(".")[2]


def pick(
    namespace: Mapping[str, Any], names: Sequence[str], place: str, remedy: str
) -> dict[str, Any]:
    values = {}
    for name in names:
        path, *attributes = str(name).split(".")
        if path not in namespace:
            hint = _close_match(path, namespace) or remedy
            raise UsageError(f"There is no variable {path!r} {place}. {hint}")
        value = namespace[path]
        for attribute in attributes:
            try:
                value = getattr(value, attribute)
            except AttributeError as error:
                if attribute in dir(value):  # A property, which has a reason of its own.
                    raise UsageError(
                        f"{path}.{attribute} cannot be read {place}: {error}"
                    ) from None
                hint = _close_match(attribute, dir(value)) or f"dir({path}) lists those it has."
                raise UsageError(f"{path} has no attribute {attribute!r} {place}. {hint}") from None
            path += f".{attribute}"
        values[name] = value
    return values


def _close_match(name: str, known: Iterable[str]) -> str | None:
    hint = suggestion(name, [each for each in known if not each.startswith("_")])
    return hint if hint.endswith("?") else None
