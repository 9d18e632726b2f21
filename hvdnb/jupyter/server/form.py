"""The start form's fields, and the verdict on its values.

This runs as a process of its own, in the notebook's folder, since profiles and host files are
found from there. A question arrives as JSON on standard input, and the answer leaves likewise.
"""

import json
import sys
from dataclasses import asdict, fields
from typing import Any

from hvdnb.config import profiles
from hvdnb.config.spec import LAUNCHER_OPTIONS, ClusterSpec, flag
from hvdnb.config.start_line import parse_line, read_line, write_line
from hvdnb.errors import UsageError
from hvdnb.jupyter.server.model import OptionView

_FOR_OTHER_HOSTS = ("per_node", "interface", "connect_timeout")
# In the form's order; the others are folded away.
_COMMON = (
    *("launcher", "profile", "workers", "hosts", "nodes", "per_node"),
    *("partition", "time", "gres", "image", "namespace", "pod_cpus", "pod_memory", "pod_gpus"),
    *("gpus", "name", "keep"),
)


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
    for option in fields(ClusterSpec):
        name, meta = option.name, option.metadata
        choices = meta["metavar"].split("|")
        is_choice = len(choices) > 1 and all(map(str.isalpha, choices))
        options.append(
            OptionView(
                name=name,
                flag=flag(name),
                metavar=meta["metavar"],
                help=meta["help"],
                choices=profile_names if name == "profile" else choices * is_choice,
                repeats=meta.get("repeats", False),
                launchers=_launchers_of(name),
                is_common=name in _COMMON,
            )
        )
    order = [*_COMMON, *(option.name for option in options)]
    return sorted(options, key=lambda option: order.index(option.name))


def _launchers_of(name: str) -> list[str]:
    if name in _FOR_OTHER_HOSTS:
        return [launcher for launcher in LAUNCHER_OPTIONS if launcher != "local"]
    return [launcher for launcher, names in LAUNCHER_OPTIONS.items() if name in names]


if __name__ == "__main__":
    question = json.load(sys.stdin)
    is_check = "values" in question
    print(json.dumps(check(question["values"]) if is_check else describe(question["line"])))
