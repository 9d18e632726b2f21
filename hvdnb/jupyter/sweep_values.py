"""The values of `%%hvd --sweep lr=0.1,0.01`."""

import ast
import keyword
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from hvdnb.errors import UsageError

_EXAMPLE = "Write it like --sweep lr=0.1,0.01."
_WORDS = {
    "true": True,
    "false": False,
    "none": None,
    "inf": math.inf,
    "-inf": -math.inf,
    "nan": math.nan,
}
_NUMBER = r"[-+]?[\d.]+(e[-+]?\d+)?"
_NUMBERS_IN_A_ROW = re.compile(rf"{_NUMBER}(\s*[;:|\s]\s*{_NUMBER})+;?", re.IGNORECASE)
_NOT_A_LITERAL = ValueError, SyntaxError, TypeError, MemoryError, RecursionError


def parse_sweeps(
    words: Sequence[str], variables: Mapping[str, Any] | None = None
) -> dict[str, list[Any]]:
    """The magic's line is cut at spaces, so one name's values may be several words."""
    texts: dict[str, str] = {}
    name = ""
    for word in words:
        if match := re.fullmatch(r"([^\W\d]\w*)=(.*)", word, re.DOTALL):
            name = match[1]
            if name in texts:
                raise UsageError(f"--sweep has {name} twice. Give all its values together.")
            if keyword.iskeyword(name) or name in ("hvd", "hvdnb"):
                raise UsageError(f"--sweep cannot set {name}. Choose another name.")
            texts[name] = match[2]
        elif name:
            texts[name] += f" {word}"
        else:
            raise UsageError(f"--sweep {word}: a name and its values are needed. {_EXAMPLE}")
    for name, text in texts.items():
        if isinstance((variables or {}).get(text), list):
            raise UsageError(
                f"--sweep {name}={text} would run one trial, with the word {text!r}. For the "
                f"values in your list, write --sweep {name}={{{text}}}."
            )
    return {name: _values(name, text.strip()) for name, text in texts.items()}


def _values(name: str, text: str) -> list[Any]:
    items = _split(text.removesuffix(","))
    if len(items) == 1 and text.startswith("[") and text.endswith("]"):  # As from {a_list}.
        items = _split(text[1:-1].strip().removesuffix(","))
    if not all(items):
        raise UsageError(f"--sweep {name}={text} has an empty value. {_EXAMPLE}")
    return [_value(name, item) for item in items]


def _split(text: str) -> list[str]:
    """At the commas outside brackets."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items]


def _value(name: str, text: str) -> Any:
    """A Python literal, or else the text."""
    with suppress(*_NOT_A_LITERAL):
        return ast.literal_eval(text)
    if _NUMBERS_IN_A_ROW.fullmatch(text) or re.search(r"[\s;]", text):
        raise UsageError(f"--sweep {name}: put commas between the values of {text!r}.")
    if re.match(r"\w+=", text):
        raise UsageError(f"--sweep {name}: give {text} a --sweep of its own.")
    if re.search(r"[$()\[\]{}]", text):
        raise UsageError(
            f"--sweep {name}: {text!r} is not a number, a word or a tuple of numbers. "
            "For other values, use hvdnb.current().sweep."
        )
    return _WORDS.get(text.lower(), text)
