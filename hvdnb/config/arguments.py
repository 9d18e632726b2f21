"""Command-line parsing shared by the magics and the `hvdnb` command."""

import argparse
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from hvdnb.config.options import flag
from hvdnb.config.spec import OPTIONS
from hvdnb.errors import UsageError, suggestion

_SBATCH_FLAGS = ("--mem", "--qos", "--ntasks", "--cpus-per", "--gpus-per", "--nodelist", "--reserv")


class HelpShown(Exception):
    """The parser has printed its help; there is nothing else to do."""


class Parser(argparse.ArgumentParser):
    """Raises a short error with the remedy, where argparse would print its usage and exit."""

    def __init__(self, prog: str, description: str | None = None) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def metavars(self) -> dict[str, str]:
        """For each flag what it takes, which is nothing for a switch."""
        return {flag: str(a.metavar or "") for flag, a in self._option_string_actions.items()}

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        if {"-h", "--help"} & set(_joined_with_values(words)):
            self.print_help()  # Intermixed parsing would trip over the % in a magic's name.
            raise HelpShown
        if not words:  # Most cells. Intermixed parsing formats the whole usage each time.
            return self.parse_args([])
        flags = list(self.metavars())
        arguments, unknown = self.parse_known_intermixed_args(_joined_with_values(words))
        if unknown:
            name = unknown[0].partition("=")[0]
            hint = suggestion(name, flags) if name.startswith("-") else f"See `{self.prog} --help`."
            if "--partition" in flags and name == "-p":
                hint = "Did you mean --partition?"
            elif "--sbatch-args" in flags and name.startswith(_SBATCH_FLAGS):
                hint = f"Pass Slurm's own options like this: --sbatch-args={name}=VALUE."
            elif "--env" in flags and name == "-x":
                hint = "Did you mean --env?"
            elif "-np" in words and "-np" not in flags and "-n" in flags:
                name, hint = "-np", "Did you mean -n?"
            raise UsageError(f"{self.prog} does not take {name}. {hint}")
        return arguments


def _joined_with_values(words: Sequence[str]) -> list[str]:
    """argparse would take the value of `--mpi-args "--verbose"` for another flag."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1].startswith("--") and joined[-1].endswith("-args"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def argument_type(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return parse(text)
        except UsageError as error:
            # argparse shows the message of this type only.
            raise argparse.ArgumentTypeError(str(error).removesuffix(".")) from None

    return convert


def split_line(line: str) -> list[str]:
    """Words as a shell splits them, up to a comment."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words = []
    try:
        while not line[lexer.instream.tell() :].lstrip().startswith("#"):  # type: ignore[attr-defined]
            if (word := lexer.get_token()) is None:
                break
            words.append(word)
    except ValueError as error:
        raise UsageError(f"The line cannot be read: {error}. Check its quotes.") from None
    return words


def add_start_options(parser: argparse.ArgumentParser) -> None:
    for name, meta in OPTIONS.items():
        flags = [meta["short"], flag(name)] if meta["short"] else [flag(name)]
        if meta["metavar"]:
            action = "append" if meta["repeats"] else "store"
            parser.add_argument(*flags, action=action, metavar=meta["metavar"], help=meta["help"])
        else:
            parser.add_argument(*flags, action="store_true", default=None, help=meta["help"])


def start_options(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(arguments, name) for name in OPTIONS}
    return {name: _with_dashes(value) for name, value in values.items() if value is not None}


def _with_dashes(value: Any) -> Any:
    """Before Python 3.13, argparse turns the value `--` into an empty list."""
    if isinstance(value, list):
        return [_with_dashes(each) for each in value] or "--"
    return value
