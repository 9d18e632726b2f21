"""How a start option is declared. The magic, the command line and the sidebar all read this."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hvdnb.config.option_values import parse_switch


@dataclass(frozen=True)
class Options:
    """A group of start options, whose fields are made by `option` and `switch`."""

    def given(self, *names: str) -> list[str]:
        """The flags of those of the options that are set."""
        return [flag(name) for name in names if getattr(self, name)]


def option(
    default: Any,
    parse: Callable[[Any], Any],
    metavar: str,
    help: str,
    *,
    short: str = "",
    repeats: bool = False,
    adds_up: bool = False,
    is_path: bool = False,
    is_common: bool = False,
) -> Any:
    """An option that `adds_up` is added to a profile's, and a path counts from a profile's file.

    The sidebar's form folds away all that are not common.
    """
    metadata = {
        "parse": parse,
        "metavar": metavar,
        "help": help,
        "short": short,
        "repeats": repeats or adds_up,
        "adds_up": adds_up,
        "is_path": is_path,
        "is_common": is_common,
    }
    return field(default=default, metadata=metadata)


def switch(help: str, is_common: bool = False) -> Any:
    return option(False, parse_switch, "", help, is_common=is_common)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
