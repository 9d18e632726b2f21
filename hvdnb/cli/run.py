"""`hvdnb run`"""

import argparse
import os
import re
import sys
from collections.abc import Sequence

from hvdnb.batch.running import is_notebook, run_file
from hvdnb.cli.job_options import add_job_options, job_options
from hvdnb.config.arguments import Parser
from hvdnb.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a notebook, or a script and its arguments")
    parser.add_argument("-np", "--num-proc", dest="workers", metavar="N", help="as -n")
    add_job_options(parser)


def parse(parser: Parser, words: Sequence[str]) -> argparse.Namespace:
    """As with horovodrun, the options end at the command, which may begin with `python`."""
    takes, end = parser.metavars(), 0
    while end < len(words) and words[end].startswith("-") and words[end] != "--":
        end += 2 if takes.get(words[end]) else 1
    own, command = list(words[:end]), list(words[end:])
    if command[:1] == ["--"]:
        del command[0]
    if len(command) > 1 and re.fullmatch(r"python[0-9.]*", os.path.basename(command[0])):
        interpreter = command.pop(0)
        if "/" in interpreter and os.path.abspath(interpreter) != sys.executable:
            own += ["--python", interpreter]
        if command[0] == "-u":  # Output is passed on line by line anyway.
            del command[0]
        if command and command[0].startswith("-"):
            raise UsageError(f"`python {command[0]}` is not supported. Give the script's path.")
    if command and is_notebook(command[0]):
        own, command = own + command[1:], command[:1]
    arguments = parser.parse([*own, *command[:1]])
    arguments.script_arguments = command[1:]
    return arguments


def run(arguments: argparse.Namespace) -> int:
    options = job_options(arguments)
    return run_file(arguments.file, arguments.script_arguments, options, arguments.max_restarts)
