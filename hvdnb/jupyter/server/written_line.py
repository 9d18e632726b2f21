"""A start line as the user wrote it, in which the form changes only the options that it must."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hvdnb.config.options import flag
from hvdnb.config.spec import OPTIONS
from hvdnb.config.start_line import read_line, write_line

_COMMAND = "%hvd start"
_HEAD = re.compile(r"%hvd\s+start\b")
# IPython fills in {an expression} before the magic splits the line, so that may hold spaces.
_WORD = r"""(?:\{\{|\{[^{}]*\}|'[^']*'|"(?:\\.|[^"\\])*"|\\[^\n]|[^\s'"\\])++"""
_GAP_AND_WORD = re.compile(rf"((?:\s|\\\n)+)(?!#)({_WORD})(?=\s|\\\n|$)")
_NAMES = {
    spelling: name
    for name, meta in OPTIONS.items()
    for spelling in (flag(name), meta["short"])
    if spelling
}


@dataclass(frozen=True)
class _Piece:
    """One option with its value, or a word that is no option."""

    gap: str
    text: str
    name: str | None = None
    # As it stands in the line if it has variables, and otherwise without its quotes.
    value: str | bool = ""


class WrittenLine:
    """An empty text stands for a notebook that has no start line yet."""

    def __init__(self, text: str) -> None:
        head = _HEAD.match(text)
        self._head, rest = (head[0], text[head.end() :]) if head else (_COMMAND, "")
        words, end = [], 0
        while match := _GAP_AND_WORD.match(rest, end):
            words.append((match[1], match[2]))
            end = match.end()
        self._pieces = list(_pieces(words))
        # A comment, or what follows a quote that is never closed.
        self._tail = rest[end:]

    @property
    def values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for piece in self._pieces:
            if piece.name and OPTIONS[piece.name]["repeats"]:
                values.setdefault(piece.name, []).append(piece.value)
            elif piece.name:
                values[piece.name] = piece.value
        return values

    @property
    def has_variables(self) -> bool:
        return any(_has_variables(piece.text) for piece in self._pieces)

    def without_variables(self) -> str:
        """What can be judged without the kernel, on one line."""
        texts = [piece.text for piece in self._pieces if not _has_variables(piece.text)]
        return " ".join([_COMMAND, *texts, self._tail]).replace("\\\n", " ")

    def with_values(self, values: Mapping[str, Any]) -> str:
        write_line(values)  # Refuses what is no option, or no value for it.
        present = self.values
        changed = {
            name: self._texts(name, values.get(name))
            for name in OPTIONS
            if values.get(name) != present.get(name)
        }
        parts = [self._head]
        for piece in self._pieces:
            if piece.name not in changed:
                parts.append(piece.gap + piece.text)
            elif changed[piece.name]:
                parts.append(piece.gap + changed[piece.name].pop(0))
        parts += [f" {text}" for texts in changed.values() for text in texts]
        return "".join(parts) + self._tail

    def _texts(self, name: str, value: Any) -> list[str]:
        entries = value if isinstance(value, list) else [value]
        return [text for entry in entries if (text := self._text(name, entry))]

    def _text(self, name: str, value: Any) -> str:
        earlier = [piece for piece in self._pieces if piece.name == name]
        for piece in earlier:
            if piece.value == value:
                return piece.text
        short = OPTIONS[name]["short"]
        is_long = any(piece.text.startswith("--") for piece in earlier)
        spelling = short if short and not is_long else flag(name)
        # Braces and dollars are plain text, except in an option that already has variables.
        if any(_has_variables(piece.text) for piece in earlier) and _is_word_with_variables(value):
            return f"{spelling} {value.strip()}"
        text = write_line({name: value}).removeprefix(_COMMAND).strip()
        if short and text.startswith(f"{short} "):
            return spelling + text.removeprefix(short)
        return text


def _pieces(words: list[tuple[str, str]]) -> Iterator[_Piece]:
    while words:
        gap, text = words.pop(0)
        name, value = _split_flag(text)
        if name and OPTIONS[name]["metavar"] and value is None and words:
            space, value = words[0]
            if not value.startswith("-") or text.endswith("-args"):
                text += space + words.pop(0)[1]
        if name and value and OPTIONS[name]["metavar"] and _has_variables(text):
            yield _Piece(gap, text, name, value)
        elif name and (read := read_line(f"{_COMMAND} {text}".replace("\\\n", " "))):
            yield _Piece(gap, text, name, read[name][0] if OPTIONS[name]["repeats"] else read[name])
        else:
            yield _Piece(gap, text)


def _split_flag(word: str) -> tuple[str | None, str | None]:
    """The option's name, and its value if the word holds that too, as -n2 and --name=a do."""
    start, equals, value = word.partition("=")
    if start in _NAMES:
        return _NAMES[start], value if equals else None
    return _NAMES.get(word[:2]), word[2:]


def _has_variables(text: str) -> bool:
    return bool(re.search(r"[{}]|\$[\w.]", re.sub(r"{{|}}", " ", text)))


def _is_word_with_variables(value: object) -> bool:
    if not isinstance(value, str):
        return False
    return _has_variables(value) and bool(re.fullmatch(_WORD, value.strip()))
