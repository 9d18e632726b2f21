"""Lists what a release of hvdnb offers. It works for the first release and for this one."""

import importlib
import inspect

import hvdnb
from hvdnb.cli.main import _COMMANDS


def parameters(function):
    return [
        str(each.replace(annotation=each.empty))
        for each in inspect.signature(function).parameters.values()
    ]


def flags(parser):
    choices = [
        f"{action.dest}={choice}" for action in parser._actions for choice in action.choices or ()
    ]
    return sorted([*parser._option_string_actions, *choices])


def interface(parsers, routes):
    found = {"routes": list(routes.ROUTES), "%%hvd": flags(parsers.CELL)}
    found |= {f"%hvd {name}": flags(parsers.command_parser(name)) for name in parsers.COMMANDS}
    for name in _COMMANDS:
        parser = parsers.Parser("hvdnb")
        importlib.import_module(f"hvdnb.cli.{name}").add_arguments(parser)
        found[f"hvdnb {name}"] = flags(parser)
    members = {f"hvdnb.{name}": getattr(hvdnb, name) for name in hvdnb.__all__}
    members |= {f"Cluster.{n}": m for n, m in inspect.getmembers(hvdnb.Cluster) if n[0] != "_"}
    return found | {n: parameters(m) if inspect.isroutine(m) else [] for n, m in members.items()}
