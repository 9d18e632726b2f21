"""The start form's fields, and the verdict on its values.

This runs as a process of its own, in the notebook's folder, since profiles and host files are
found from there. A question arrives as JSON on standard input, and the answer leaves likewise.
"""

import json
import sys
from dataclasses import asdict
from typing import Any

from hvdnb.config import profiles
from hvdnb.config.options import flag
from hvdnb.config.spec import OPTIONS, ClusterSpec
from hvdnb.config.start_line import parse_line, read_line, write_line
from hvdnb.errors import UsageError
from hvdnb.jupyter.server.model import OptionView
from hvdnb.launchers.table import LAUNCHER_OPTIONS, LAUNCHERS, launchers_taking

_FOR_OTHER_HOSTS = ("per_node", "interface", "connect_timeout")
# The form's order. The other common options stand between these, and the rest are folded away.
_FIRST = ("launcher", "profile", "workers")
_LAST = ("per_node", "gpus", "name", "keep")


def describe(line: str) -> dict[str, Any]:
    """`line` is the notebook's present start line, if it has one."""
    return {"options": [asdict(option) for option in _options()], "values": read_line(line)}


def check(values: dict[str, Any]) -> dict[str, Any]:
    line = ""
    try:
        line = write_line(values)
        options = parse_line(line)
        # `--env NAME` takes the kernel's value, which this process need not have.
        options["env"] = [
            entry if "=" in entry else f"{entry}=" for entry in options.get("env", ())
        ]
        ClusterSpec.from_options(options)
    except UsageError as error:
        return {"line": line, "error": str(error)}
    return {"line": line, "error": None}


def _options() -> list[OptionView]:
    # The check reports a faulty file once a profile is chosen.
    options, profile_names = [], profiles.profile_names(skip_faulty=True)
    between = [name for name in OPTIONS if name not in (*_FIRST, *_LAST)]
    for name in [*_FIRST, *between, *_LAST]:
        meta = OPTIONS[name]
        choices = meta["metavar"].split("|")
        if name == "profile":
            choices = profile_names
        elif len(choices) == 1 or not all(map(str.isalpha, choices)):
            choices = []
        options.append(
            OptionView(
                name=name,
                flag=flag(name),
                metavar=meta["metavar"],
                help=meta["help"],
                choices=choices,
                repeats=meta["repeats"],
                launchers=_launchers_of(name),
                is_common=meta["is_common"],
            )
        )
    return sorted(options, key=lambda option: not option.is_common)


def _launchers_of(name: str) -> list[str]:
    if name in _FOR_OTHER_HOSTS:
        return [launcher for launcher in LAUNCHERS if launcher != "local"]
    return launchers_taking([name]) if name in LAUNCHER_OPTIONS else []


if __name__ == "__main__":
    question = json.load(sys.stdin)
    is_check = "values" in question
    print(json.dumps(check(question["values"]) if is_check else describe(question["line"])))
