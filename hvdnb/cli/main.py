"""Dispatches `hvdnb COMMAND` to the module of that name, which is loaded only then."""

import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from hvdnb.config.arguments import HelpShown, Parser
from hvdnb.errors import HvdnbError, UsageError, suggestion
from hvdnb.system.logs import log, log_to_stderr

_COMMANDS = {
    "setup": "Build and install Horovod for this environment.",
    "doctor": "Check the environment, and name each remedy.",
    "plan": "Show where workers would be placed, without starting them.",
    "list": "List your running clusters.",
    "stop": "Stop a cluster.",
    "run": "Run a script or notebook as a batch job.",
    "export": "Turn a notebook into a script, a Slurm job or a Kubernetes job.",
    "bench": "Measure training, inference and collectives, or search for the best layout.",
    "tfrecords": "Convert image folders to shuffled TFRecord shards.",
    "examples": "Copy the workshop's notebooks into a folder.",
}


def main(words: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if words is None else words) or ["--help"]
    try:
        log_to_stderr("command")
        return _dispatch(command, rest)
    except HelpShown:
        return 0
    except HvdnbError as error:
        print(f"hvdnb: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130


def _dispatch(command: str, words: Sequence[str]) -> int:
    if command in ("-h", "--help"):
        print("\n".join(f"hvdnb {name:<10} {summary}" for name, summary in _COMMANDS.items()))
        return 0
    if command == "--version":
        print(metadata.version("hvdnb"))
        return 0
    if command not in _COMMANDS:
        raise UsageError(f"There is no command {command!r}. {suggestion(command, _COMMANDS)}")
    log.debug("running hvdnb %s", command)
    module = import_module(f"hvdnb.cli.{command}")
    parser = Parser(f"hvdnb {command}", _COMMANDS[command])
    module.add_arguments(parser)
    parse = getattr(module, "parse", Parser.parse)
    return module.run(parse(parser, words))
