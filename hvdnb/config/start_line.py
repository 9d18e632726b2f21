"""Between the start form's values and a `%hvd start` line."""

import io
import re
import shlex
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import fields
from typing import Any

from hvdnb.config.arguments import HelpShown, Parser, add_start_options, split_line, start_options
from hvdnb.config.spec import ClusterSpec, flag
from hvdnb.errors import UsageError, suggestion

_COMMAND = "%hvd start"
_OPTIONS = {option.name: option.metadata for option in fields(ClusterSpec)}


def write_line(values: Mapping[str, Any]) -> str:
    """A value is True for a switch, a list for an option that repeats, and otherwise text."""
    for name in values:
        if name not in _OPTIONS:
            raise UsageError(f"There is no option {name!r}. {suggestion(name, _OPTIONS)}")
    words = [_COMMAND]
    for name, meta in _OPTIONS.items():
        value = values.get(name)
        if not meta["metavar"] and isinstance(value, bool):
            words += [flag(name)] * value
        elif value is not None:
            for text in value if meta.get("repeats") and isinstance(value, list) else [value]:
                words += _option_words(name, text)
    return " ".join(words)


def _option_words(name: str, text: object) -> list[str]:
    if not _OPTIONS[name]["metavar"]:
        raise UsageError(f"{flag(name)} is a switch. Give true or false.")
    if not isinstance(text, str) or not text.isprintable():
        raise UsageError(f"{flag(name)}: {text!r} cannot be used. Give one line of text.")
    if not (text := text.strip()):
        return []
    if text.startswith("-"):  # It would pass for another flag.
        return [f"{flag(name)}={_quote(text)}"]
    return [_OPTIONS[name].get("short", flag(name)), _quote(text)]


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
