"""Between options as text and a `%hvd start` line, for the start form and for exports."""

import io
import re
import shlex
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from typing import Any

from hvdnb.config.arguments import HelpShown, Parser, add_start_options, split_line, start_options
from hvdnb.config.options import flag
from hvdnb.config.spec import OPTIONS
from hvdnb.errors import UsageError, suggestion


def write_line(values: Mapping[str, Any], is_for_script: bool = False) -> str:
    """A value is True for a switch, a list for an option that repeats, and otherwise text.

    A script's line has long flags, and IPython does not fill in its variables.
    """
    for name in values:
        if name not in OPTIONS:
            raise UsageError(f"There is no option {name!r}. {suggestion(name, OPTIONS)}")
    words = ["%hvd start"]
    for name, meta in OPTIONS.items():
        value = values.get(name)
        if not meta["metavar"] and isinstance(value, bool):
            if value:
                words.append(flag(name))
        elif value is not None:
            for text in value if meta["repeats"] and isinstance(value, list) else [value]:
                words += _option_words(name, text, is_for_script)
    return " ".join(words)


def _option_words(name: str, text: object, is_for_script: bool) -> list[str]:
    if not OPTIONS[name]["metavar"]:
        raise UsageError(f"{flag(name)} is a switch. Give true or false.")
    if not isinstance(text, str) or not text.isprintable():
        raise UsageError(f"{flag(name)}: {text!r} cannot be used. Give one line of text.")
    if is_for_script:
        start, quoted = flag(name), shlex.quote(text)
    elif text := text.strip():
        start, quoted = OPTIONS[name]["short"] or flag(name), _quote(text)
    else:
        return []
    if text.startswith("-"):  # It would pass for another flag.
        return [f"{flag(name)}={quoted}"]
    return [start, quoted]


def _quote(text: str) -> str:
    """IPython fills in {name} and $name before the magic splits the line."""
    quoted = shlex.quote(text).replace("{", "{{").replace("}", "}}")
    # IPython spares a $ that it takes to be in single quotes, but these marks make it miscount.
    return re.sub(r"\$(?=[\w.$])", "$''", quoted)


def read_line(line: str) -> dict[str, Any]:
    """The values of a line, or none if it is faulty or takes some from the kernel's variables."""
    if re.search(r"[{}]|\$[\w.]", re.sub(r"{{|}}", " ", line)):
        return {}
    with suppress(UsageError, HelpShown), redirect_stdout(io.StringIO()):
        return parse_line(line)
    return {}


def parse_line(line: str) -> dict[str, Any]:
    """Reads a line without variables, as the magic does."""
    parser = Parser("start")
    add_start_options(parser)
    words = split_line(line.replace("{{", "{").replace("}}", "}"))
    return start_options(parser.parse(words[2:]))
