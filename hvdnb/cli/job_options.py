"""The flags that `hvdnb run` and `hvdnb export` share."""

import argparse
import re
from typing import Any

from hvdnb.config.arguments import add_start_options, start_options
from hvdnb.config.options import flag
from hvdnb.errors import UsageError


def add_job_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-restarts",
        type=_restart_count,
        default=0,
        metavar="N",
        help="how often to start again after a lost worker",
    )
    add_start_options(parser)


def job_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = start_options(arguments)
    for name in ("keep", "idle_timeout"):
        if name in options:
            raise UsageError(f"A job's workers end with it. Leave {flag(name)} out.")
    return options


def _restart_count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,6}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)
