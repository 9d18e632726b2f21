"""Tab completion for the magics' commands and flags, and for the workers' variables."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, context_matcher
from IPython.core.interactiveshell import InteractiveShell

from hvdnb.client import registry
from hvdnb.config.arguments import Parser
from hvdnb.config.profiles import profile_names
from hvdnb.errors import HvdnbError
from hvdnb.jupyter import auto, parsers

# These take a path, which IPython completes itself.
_PATH_METAVARS = ("FILE", "PATH", "IMAGE", "SRC[:DST]")


def install(shell: InteractiveShell, worker_names: Callable[[str], list[str]]) -> None:
    """`worker_names` gives the workers' names, or dotted attributes, that start with a text."""
    completer = _Completer(shell, worker_names)

    @context_matcher(identifier="hvdnb", priority=10)
    def match(context: CompletionContext) -> Any:
        with suppress(HvdnbError):
            return completer.complete(context)
        return {"completions": []}

    matchers = shell.Completer.custom_matchers
    matchers[:] = [m for m in matchers if getattr(m, "matcher_identifier", "") != "hvdnb"]
    matchers.append(match)


class _Completer:
    def __init__(self, shell: InteractiveShell, worker_names: Callable[[str], list[str]]) -> None:
        self._shell = shell
        self._worker_names = worker_names

    def complete(self, context: CompletionContext) -> dict[str, Any]:
        lines = context.full_text.split("\n")
        line = lines[context.cursor_line][: context.cursor_position]
        if magic := re.fullmatch(r"\s*(%%?hvd)\s(.*?)([^\s,]*)", line):
            word = magic[3]
            choices = self._choices(magic[1], magic[2].split(), word)
            return _result(word, choices or (), is_all=choices is not None)
        is_auto = auto.to_workers in self._shell.input_transformers_cleanup
        name = re.search(r"(?<![\w.)\]'\"])[^\W\d][\w.]*$", line)
        if name and (is_auto or re.match(r"\s*%%hvd\b", context.full_text)):
            found = self._worker_names(name[0])
            # The cell may also use names that it defines itself.
            return _result(name[0], found, is_all=bool(found) and "." in name[0])
        return {"completions": []}

    def _choices(self, magic: str, before: list[str], word: str) -> Iterable[str] | None:
        if magic == "%%hvd":
            flag = next((earlier for earlier in reversed(before) if earlier[0] == "-"), "")
            takes = {"-i": "push", "--input": "push", "-o": "pull", "--output": "pull"}.get(flag)
            return self._arguments(parsers.CELL, takes, before, word)
        if not before:
            return parsers.COMMANDS
        if before[0] not in parsers.COMMANDS:
            return ()
        return self._arguments(parsers.command_parser(before[0]), before[0], before, word)

    def _arguments(
        self, parser: Parser, command: str | None, before: list[str], word: str
    ) -> Iterable[str] | None:
        flags, last = parser.metavars(), before[-1] if before else ""
        if word.startswith("-"):
            return flags
        if last == "--profile":
            return profile_names()
        if (metavar := flags.get(last)) and metavar != "NAMES":
            if metavar in _PATH_METAVARS:
                return None
            return re.findall(r"\b[a-z]+\b", metavar) if "|" in metavar else []
        if command in ("push", "scatter"):
            hidden = self._shell.user_ns_hidden
            return [name for name in self._shell.user_ns if name[0] != "_" and name not in hidden]
        if command in ("pull", "gather"):
            return self._worker_names(word)
        if command == "attach":
            return [record.name for record in registry.running()]
        return ["on", "off"] if command == "auto" else flags


def _result(word: str, choices: Iterable[str], is_all: bool) -> dict[str, Any]:
    completions = [SimpleCompletion(c, type="param") for c in choices if c.startswith(word)]
    return {"completions": completions, "matched_fragment": word, "suppress": is_all}
