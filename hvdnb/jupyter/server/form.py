"""The start form's fields, and the verdict on its values.

This runs as a process of its own, in the notebook's folder, since profiles and host files are
found from there. A question arrives as JSON on standard input, and the answer leaves likewise.
"""

import io
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from hvdnb.client import registry
from hvdnb.config import profiles
from hvdnb.config.arguments import HelpShown
from hvdnb.config.options import flag
from hvdnb.config.spec import OPTIONS, ClusterSpec, parse_options
from hvdnb.config.start_line import parse_line
from hvdnb.errors import UsageError
from hvdnb.jupyter.server.model import OptionView
from hvdnb.jupyter.server.written_line import WrittenLine
from hvdnb.launchers.table import LAUNCHER_OPTIONS, LAUNCHERS, launchers_taking

_FOR_OTHER_HOSTS = ("per_node", "interface", "connect_timeout")
# The form's order. The other common options stand between these, and the rest are folded away.
_FIRST = ("launcher", "profile", "workers")
_LAST = ("per_node", "gpus", "name", "keep")


def describe(line: str) -> dict[str, Any]:
    """`line` is the notebook's present start line, if it has one."""
    options = [asdict(option) for option in _options()]
    return {"options": options, "values": WrittenLine(line).values}


def check(values: dict[str, Any], line: str = "", cluster: str = "") -> dict[str, Any]:
    """Puts the values into the present `line`. `cluster` is the id of the notebook's workers."""
    try:
        line = WrittenLine(line).with_values(values)
        return {"line": line, "error": None, "keeps_workers": _judge(WrittenLine(line), cluster)}
    except UsageError as error:
        return {"line": line, "error": str(error), "keeps_workers": False}


def _judge(line: WrittenLine, cluster: str) -> bool:
    """Raises for a faulty line. Returns whether `%hvd start` is sure to leave the cluster alone."""
    try:
        with redirect_stdout(io.StringIO()):
            given = parse_line(line.without_variables())
    except HelpShown:
        raise UsageError("--help starts no workers. Take it out of the cell's line.") from None
    # `--env NAME` takes the kernel's value, which this process need not have.
    env = [entry if "=" in entry else f"{entry}=" for entry in given.get("env", ())]
    options = given | {"env": env}
    if line.has_variables:
        parse_options(options)  # Whether they go together depends on the variables.
        return False
    spec = ClusterSpec.from_options(options)
    if spec.dry_run or not given:
        return True
    return any(each.folder.name == cluster and each.spec == spec for each in registry.running())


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
    print(json.dumps(check(**question) if "values" in question else describe(**question)))
