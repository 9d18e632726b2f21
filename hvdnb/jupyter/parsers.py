"""The commands and flags of the magics."""

from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress

from hvdnb.config.arguments import Parser, add_start_options, argument_type
from hvdnb.config.values import parse_count, parse_indices
from hvdnb.errors import UsageError
from hvdnb.serialization.variables import last_name
from hvdnb.tools.doctor.options import add_doctor_options

HISTORY_ROWS = 20

COMMANDS = {
    "start": "Start the workers, unless they run with these options.",
    "status": "Show each worker's host, cores, GPU and threads.",
    "stop": "Stop the workers.",
    "restart": "Replace the workers with new ones.",
    "recover": "After a worker's death: new workers, with the variables that were rescued.",
    "resize": "Change the number of workers, and keep their variables.",
    "list": "List your running clusters.",
    "attach": "Reconnect to a cluster started with --keep.",
    "push": "Copy variables from the notebook to every rank.",
    "pull": "Copy variables, or attributes like a.b, from a rank to the notebook.",
    "scatter": "Split arrays along axis 0 among the ranks.",
    "gather": "Join the ranks' parts of arrays in the notebook.",
    "logs": "Show a rank's full output.",
    "where": "Show every rank's Python stack, also while it is busy.",
    "debug": "Open pdb where the last error was raised.",
    "wait": "Wait for the background cell, and show its output.",
    "interrupt": "Stop the background cell.",
    "history": "List the cells that have run in this folder.",
    "show": "Show a past cell's output, error and curves again.",
    "compare": "Plot past cells or trials together, and list what differed.",
    "auto": "Send every cell to the workers, or stop doing so.",
    "pip": "Install packages, once for each environment of the workers.",
    "doctor": "Check the environment and the cluster, and name each remedy.",
}


def overview() -> str:
    lines = [f"%hvd {name:<10} {summary}" for name, summary in COMMANDS.items()]
    return "\n".join([*lines, f"{'%%hvd':<15} {CELL.description}"])


def line_help() -> str:
    return (
        f"Manages the Horovod workers. Each command has --help.\n\n{overview()}\n\n"
        "Examples:\n"
        "  %hvd start -n 2                    two workers on this machine\n"
        "  %hvd start -H a:2,b:2              on ssh hosts\n"
        "  %hvd start -N 2 --gres gpu:4       as a Slurm job\n"
        "  %hvd start -n 4 --image IMAGE      as Kubernetes pods\n"
        "  %hvd pull model                    from rank 0 to the notebook"
    )


def cell_help() -> str:
    return (
        f"{CELL.format_help()}\n"
        "The cell has `hvd` and `hvdnb`, and the workers keep their variables between cells.\n\n"
        "Example:\n"
        "  %%hvd -i x,y -o model\n"
        "  model = ...\n"
        "  hvdnb.fit(model, x, y, epochs=5, batch_size=64)"
    )


class _PipParser(Parser):
    def parse(self, words: Sequence[str]) -> Namespace:
        """After the first word, every flag is pip's."""
        if len(words) < 2 or words[0].startswith("-"):
            return super().parse(words)
        return self.parse_args([words[0], "--", *words[1:]])


def command_parser(command: str) -> Parser:
    kind = _PipParser if command == "pip" else Parser
    parser = kind(f"%hvd {command}", COMMANDS[command])
    if command in ("push", "pull", "scatter", "gather"):
        parser.add_argument("names", nargs="+", metavar="NAME")
    if command == "start":
        add_start_options(parser)
    elif command == "attach":
        parser.add_argument("name", metavar="NAME")
    elif command == "resize":
        parser.add_argument("n", type=argument_type(parse_count), metavar="N", help="workers")
    elif command == "history":
        parser.add_argument("--all", action="store_true", help=f"not only the last {HISTORY_ROWS}")
    elif command == "show":
        parser.add_argument(
            "id", nargs="?", type=argument_type(_id), metavar="ID", help="by default the last"
        )
    elif command == "compare":
        parser.add_argument("ids", nargs="*", metavar="ID", help="12, or 12.3 for its trial 3")
    elif command == "debug":
        parser.add_argument("--rank", type=int, help="by default the rank that raised first")
    elif command == "auto":
        parser.add_argument("state", choices=["on", "off"])
    elif command == "doctor":
        add_doctor_options(parser)
    elif command == "pip":
        parser.add_argument("action", choices=["install"])
        parser.add_argument("arguments", nargs="+", metavar="ARGUMENT", help="as for pip")
    elif command == "pull":
        source = parser.add_mutually_exclusive_group()
        source.add_argument("--rank", type=int, default=0, help="the rank to read (default 0)")
        source.add_argument("--all", action="store_true", help="a list by rank for each name")
    elif command == "logs":
        parser.add_argument("--rank", type=int, default=0, help="the rank to read (default 0)")
        parser.add_argument("--lines", metavar="N", help="only the last N lines")
    return parser


def variable_names(words: Sequence[str]) -> list[str]:
    return _names(words, allows_attributes=False)


def pulled_names(words: Sequence[str]) -> list[str]:
    """Variables, or their attributes as in `gan.generator`."""
    names = _names(words, allows_attributes=True)
    bound: dict[str, str] = {}
    for name in names:
        if (other := bound.setdefault(last_name(name), name)) != name:
            raise UsageError(
                f"{other} and {name} would both be bound to {last_name(name)}. "
                "Assign one of them to another name in a %%hvd cell first."
            )
    return names


def _names(words: Sequence[str], allows_attributes: bool) -> list[str]:
    names = [name for word in words for name in word.replace(",", " ").split()]
    for name in names:
        parts = name.split(".") if allows_attributes else [name]
        if not all(part.isidentifier() for part in parts):
            raise UsageError(f"{name!r} is not a variable's name. Assign the value to one first.")
    return list(dict.fromkeys(names))


def _sizes(text: str) -> list[int]:
    with suppress(UsageError):
        if len(sizes := parse_indices(text)) > 1 and sizes[0] > 0:
            return list(sizes)
    raise UsageError("Give two or more numbers of workers, without spaces, like 1,2,4.")


def _id(text: str) -> int:
    if not (text.isascii() and text.isdecimal()):
        raise UsageError(f"{text!r} is not an id. Give a number from `%hvd history`.")
    return int(text)


def _show(value: str) -> str | int:
    if value not in ("merged", "all") and not value.isdecimal():
        raise UsageError(value)
    return int(value) if value.isdecimal() else value


_show.__name__ = "merged|all|RANK"  # argparse names the type in its error.

CELL = Parser("%%hvd", "Run the cell on every rank.")
CELL.add_argument("-r", "--ranks", "--targets", metavar="0,2-3", help="only on these ranks")
for _flags, _help in [
    (("-i", "--input"), "variables to push first"),
    (("-o", "--output"), "variables to pull afterwards, from the first of the ranks"),
]:
    CELL.add_argument(*_flags, action="extend", nargs="+", default=[], metavar="NAMES", help=_help)
CELL.add_argument(
    "--show", type=_show, default="merged", metavar="merged|all|RANK", help="whose output to show"
)
CELL.add_argument("--local", action="store_true", help="then run the cell in the notebook too")
CELL.add_argument("--background", action="store_true", help="return at once; see %%hvd wait")
CELL.add_argument("--timeline", metavar="FILE", help="record computing and waiting, for Perfetto")
CELL.add_argument(
    "--scale",
    type=argument_type(_sizes),
    metavar="1,2,4",
    help="run on new workers of each number, and plot the speeds",
)
CELL.add_argument(
    "--sweep",
    action="extend",
    nargs="+",
    default=[],
    metavar="NAME=A,B",
    help="run the cell once for each combination of values",
)
CELL.add_argument(
    "--per-trial", type=argument_type(parse_count), metavar="K", help="ranks for each (default 1)"
)
CELL.add_argument("--no-drift-check", action="store_true", help="let the ranks' models differ")
