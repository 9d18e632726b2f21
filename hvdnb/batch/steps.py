"""A notebook as a list of steps that need no IPython, or the reasons why it cannot be one."""

import argparse
import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from IPython.core.inputtransformer2 import TransformerManager

from hvdnb.batch.cells import NotebookCell
from hvdnb.config.arguments import split_line
from hvdnb.config.values import parse_indices
from hvdnb.errors import UsageError, suggestion
from hvdnb.jupyter import auto, parsers

TRANSFERS = ("push", "pull", "scatter", "gather")
# These only show something, or serve someone who edits.
_IDLE_COMMANDS = (
    "status",
    "list",
    "logs",
    "where",
    "doctor",
    "wait",
    "history",
    "show",
    "compare",
    "debug",
)
_IDLE_MAGICS = re.compile(
    r"(re)?load_ext (hvdnb|autoreload|tensorboard)\s*(#.*)?$|config InlineBackend"
    r"|(matplotlib|autoreload|aimport|tensorboard|pinfo2?|whos?)\b"
)
_REMEDIES = {
    "system": "Use subprocess.run",
    "getoutput": "Use subprocess.run",
    "cd": "Use os.chdir",
    "env": "Use os.environ, or --env on the start line",
    "pip": "Install the packages beforehand",
    "conda": "Install the packages beforehand",
    "time": "Leave %time out",
    "run": "Import the file",
}
_OR_RUN = "or run the notebook itself with `hvdnb run`"


@dataclass(frozen=True)
class ScriptStep:
    """Plain code, a `%%hvd` line with its code, or a `%hvd` line alone."""

    cell: int
    magic: str = ""
    code: str = ""
    # Of the code, in an exported script.
    first_line: int = 1

    @property
    def command(self) -> str:
        """`plain`, `workers`, or the word after `%hvd`."""
        if not self.magic:
            return "plain"
        return "workers" if self.magic.startswith("%%") else [*self._words, ""][0]

    @property
    def arguments(self) -> argparse.Namespace:
        if {"-h", "--help"} & set(self._words):
            raise UsageError("It only asks for help. Remove it.")
        if self.command == "workers":
            return parsers.CELL.parse(self._words)
        if self.command not in parsers.COMMANDS:
            hint = suggestion(self.command, parsers.COMMANDS)
            raise UsageError(f"%hvd has no command {self.command!r}. {hint}")
        return parsers.command_parser(self.command).parse(self._words[1:])

    @property
    def _words(self) -> list[str]:
        return split_line(self.magic)[1:]


def refuse(problems: Sequence[tuple[int, str]]) -> None:
    """Raises with all of them, by cell, so that one round of editing is enough."""
    if problems:
        lines = dict.fromkeys(f"  cell {cell}: {text}" for cell, text in sorted(problems))
        raise UsageError("\n".join(["This cannot be carried over into a batch job:", *lines]))


class Translation:
    """`steps` have one start, and no magic but the start, transfers and `%%hvd`."""

    def __init__(self, cells: Sequence[NotebookCell], expands_variables: bool = True) -> None:
        self._expands_variables = expands_variables
        self.steps: list[ScriptStep] = []
        self.notes: list[str] = []
        self._start: ScriptStep | None = None
        self._is_running = self._is_auto = False
        problems = []
        for cell in cells:
            try:
                self._add_cell(cell)
            except UsageError as error:
                problems.append((cell.number, str(error)))
        refuse(problems)
        if self._start is None:
            raise UsageError("The notebook starts no workers. Add a cell with `%hvd start`.")
        self.start: ScriptStep = self._start

    def _add_cell(self, cell: NotebookCell) -> None:
        if not cell.is_code:
            lines = (f"# {line}".rstrip() for line in cell.source.splitlines())
            self.steps.append(ScriptStep(cell.number, code="\n".join(lines).replace("\0", "")))
            return
        if cell.may_fail:
            raise UsageError(
                "It is tagged raises-exception. Catch the error, or tag the cell skip-execution."
            )
        source = cell.source
        if self._is_auto:
            source = "".join(auto.to_workers(source.splitlines(keepends=True)))
        for step in _split(cell.number, source):
            self._add(step)

    def _add(self, step: ScriptStep) -> None:
        command = step.command
        if command == "plain":
            self.steps.append(step)
            return
        if command in _IDLE_COMMANDS:
            return
        self._is_running |= command == "start" and not self._start  # Also if it is refused.
        words = " ".join(split_line(step.magic))
        if self._expands_variables and re.search(r"\$[\w{]|\{.*\}", words):
            raise UsageError(
                f"`{step.magic}` takes a value from a variable. Write the value, {_OR_RUN}."
            )
        arguments = step.arguments
        if command == "auto":
            self._is_auto = arguments.state == "on"
        elif command == "stop":
            self._is_running = self._is_auto = False
        elif command == "start":
            self._add_start(step, arguments)
        elif command == "pip":
            raise UsageError(f"A script cannot use `%hvd pip`. {_REMEDIES['pip']}, {_OR_RUN}.")
        elif command not in ("workers", *TRANSFERS):
            raise UsageError(f"A job has no use for `%hvd {command}`. Remove the line.")
        elif not self._is_running:
            raise UsageError("No workers are running there. Put `%hvd start` before it.")
        else:
            self._check_use(step, arguments)
            self.steps.append(step)

    def _add_start(self, step: ScriptStep, arguments: argparse.Namespace) -> None:
        if arguments.dry_run:
            self._is_running = self._is_running and bool(self._start)
        elif self._start is None:
            self._start = step
            self.steps.append(step)
        elif not self._is_running or (
            any(vars(arguments).values()) and arguments != self._start.arguments
        ):
            raise UsageError(
                f"A job has one set of workers, which cell {self._start.cell} starts. "
                f"Split the notebook, {_OR_RUN}."
            )

    def _check_use(self, step: ScriptStep, arguments: argparse.Namespace) -> None:
        if step.command in ("pull", "gather"):
            parsers.pulled_names(arguments.names)
            return
        if step.command != "workers":
            parsers.variable_names(arguments.names)
            return
        parsers.variable_names(arguments.input)
        parsers.pulled_names(arguments.output)
        if arguments.ranks:
            parse_indices(arguments.ranks)
        if getattr(arguments, "scale", None):
            raise UsageError(f"--scale needs several sets of workers. Leave it out, {_OR_RUN}.")
        if arguments.sweep:
            raise UsageError(f"--sweep needs a notebook. Leave it out, {_OR_RUN}.")
        if getattr(arguments, "timeline", None):
            self.notes.append(f"cell {step.cell}: --timeline has an effect only under `hvdnb run`.")
        if arguments.background:
            self.notes.append(f"cell {step.cell}: --background cells run in the foreground.")


def _split(cell: int, source: str) -> Iterator[ScriptStep]:
    """Cuts a cell at its `%hvd` lines, and drops the magics that a job does not need."""
    python, tree = _as_python(source)
    lines, done = python.split("\n"), 0
    for statement in tree.body:
        match _magic_call(statement):
            case ["run_cell_magic", "hvd", flags, body]:
                parts = list(_split(cell, body))
                if any(part.magic for part in parts):
                    raise UsageError("%hvd does not work inside %%hvd. Give it a cell of its own.")
                yield ScriptStep(
                    cell, f"%%hvd {flags}".strip(), "\n".join(part.code for part in parts)
                )
                return
            case ["run_cell_magic", "time", _, body]:
                yield from _split(cell, body)
                return
            case ["run_line_magic", name, rest] if name == "hvd" or _IDLE_MAGICS.match(
                f"{name} {rest}"
            ):
                yield from _plain(cell, lines[done : statement.lineno - 1])
                done = statement.end_lineno or statement.lineno
                if name == "hvd":
                    yield ScriptStep(cell, f"%hvd {rest}".strip())
            case _:
                _refuse_ipython(statement)
    yield from _plain(cell, lines[done:])


def _as_python(source: str) -> tuple[str, ast.Module]:
    try:
        python = TransformerManager().transform_cell(source)
        # Behind another statement, as it will be in the script.
        compile(f"pass\n{python}", "cell", "exec", dont_inherit=True)
        return python, ast.parse(python)
    except (SyntaxError, ValueError) as error:
        place = f" in `{text.strip()}`" if (text := getattr(error, "text", None)) else ""
        reason = getattr(error, "msg", error)
        raise UsageError(f"It is not valid in a script: {reason}{place}. Rewrite it.") from None


def _plain(cell: int, lines: list[str]) -> Iterator[ScriptStep]:
    if code := "\n".join(lines).rstrip().lstrip("\n"):
        yield ScriptStep(cell, code=code)


def _magic_call(node: ast.AST) -> list[str] | None:
    """The method and arguments of what IPython has made of a magic or a shell command."""
    match node.value if isinstance(node, ast.Expr) else node:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments):
            return [method, *(str(a.value) for a in arguments if isinstance(a, ast.Constant))]
    return None


def _refuse_ipython(statement: ast.stmt) -> None:
    for node in ast.walk(statement):
        match node:
            case ast.Attribute(ast.Name("hvdnb"), "current"):
                raise UsageError(f"A script has no hvdnb.current(). Use the magics, {_OR_RUN}.")
        match _magic_call(node):
            case ["run_line_magic", "hvd", *_]:
                raise UsageError(f"%hvd is inside a block. Move it to the top level, {_OR_RUN}.")
            case ["run_line_magic" | "run_cell_magic" as method, name, *_]:
                shown = f"%%{name}" if method == "run_cell_magic" else f"%{name}"
            case ["system" | "getoutput" as name, command]:
                shown = f"!{command}"
            case [name, *_]:
                shown = f"get_ipython().{name}"
            case _:
                continue
        remedy = _REMEDIES.get(name, "Write it in Python")
        raise UsageError(f"`{shown}` needs IPython. {remedy}, {_OR_RUN}.")
