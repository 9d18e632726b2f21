"""The exported script: the cells as plain Python, with their magics in `# %%` comments."""

import ast
import io
import re
import tokenize
from collections.abc import Sequence

from hvdnb.batch.cells import NotebookCell
from hvdnb.batch.steps import ScriptStep, Translation
from hvdnb.errors import UsageError

_CALL = "hvdnb.run_cells(__file__)"
_MARK = "# %%"
_MARK_LINE = re.compile(r"# %%(?: +\[(\d{1,9})\])?(?: +(%%?hvd\b.*?))?\s*")
_HEAD = '''\
"""A batch job, exported by hvdnb from a notebook. Start it with one of:

    hvdnb run FILE
    mpiexec -n 2 python FILE
    srun --mpi=pmix python FILE

Each `# %% [N]` line begins a part of the notebook's cell N. Parts marked %%hvd run on the ranks.
The others run once, with variables of their own. Parts marked %%hvd --local do both.
"""

import hvdnb

hvdnb.run_cells(__file__)  # Runs the parts below, and exits.
'''


def is_exported(text: str) -> bool:
    return bool(re.search(rf"^{re.escape(_CALL)}", text, re.MULTILINE))


def write_script(steps: Sequence[ScriptStep]) -> str:
    text = _HEAD
    cells_by_line = {}
    for step in steps:
        lines = step.code.split("\n") if step.code else []
        for index in _mark_lines(step.code):  # Such as a `%%hvd` that was commented out.
            lines[index] = f"#{lines[index]}"
        cells_by_line[text.count("\n") + 1] = step.cell
        text += "\n".join(["", f"{_MARK} [{step.cell}] {step.magic}".rstrip(), *lines, ""])
    try:
        compile(text, "script", "exec", dont_inherit=True)
    except SyntaxError as error:
        cell = cells_by_line[max(line for line in cells_by_line if line <= (error.lineno or 0))]
        raise UsageError(f"cell {cell}: It is not valid in a script: {error.msg}.") from None
    return text


def read_script(text: str, name: str) -> list[ScriptStep]:
    """Holds an edited script to the rules of an export."""
    try:
        statements = ast.parse(text, name).body
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{name} is not valid Python: {error}.") from None
    lines, marks = text.split("\n"), _mark_lines(text)
    for statement in statements:
        is_head = ast.unparse(statement) in ("import hvdnb", _CALL) or (
            isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        )
        if not is_head and statement.lineno <= [*marks, len(lines)][0]:
            raise UsageError(
                f"{name}, line {statement.lineno}: this is in no part. Put `{_MARK}` above it."
            )
    steps: list[ScriptStep] = []
    for mark, end in zip(marks, [*marks[1:], len(lines)], strict=False):
        if not (match := _MARK_LINE.fullmatch(lines[mark])):
            raise UsageError(
                f"{name}, line {mark + 1}: `{lines[mark]}` cannot be read. Write `{_MARK}`, "
                f"`{_MARK} %%hvd FLAGS` or `{_MARK} %hvd COMMAND`."
            )
        cell, magic = int(match[1] or len(steps) + 1), match[2] or ""
        code = "\n".join(lines[mark + 1 : end]).rstrip()
        if magic.startswith("%hvd"):
            steps.append(ScriptStep(cell, magic))
            magic = ""
        if magic or code:
            steps.append(ScriptStep(cell, magic, code, first_line=mark + 2))
    kept = Translation(as_cells(steps), expands_variables=False).steps
    if any(step.magic.split()[:2] == ["%hvd", "auto"] for step in steps):
        raise UsageError(f"{name}: `%hvd auto` does not work in a script. Mark each part %%hvd.")
    magics = {step.magic for step in kept}
    return [step for step in steps if not step.magic or step.magic in magics]


def as_cells(steps: Sequence[ScriptStep]) -> list[NotebookCell]:
    # A cell magic is refused without a body.
    return [
        NotebookCell(step.cell, f"{step.magic}\n{step.code or '#'}" if step.magic else step.code)
        for step in steps
    ]


def _mark_lines(code: str) -> list[int]:
    """Only real comments count, and no line inside a string."""
    return [
        token.start[0] - 1
        for token in tokenize.generate_tokens(io.StringIO(code).readline)
        if token.type == tokenize.COMMENT and token.start[1] == 0 and token.string.startswith(_MARK)
    ]
