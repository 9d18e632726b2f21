"""`%%hvd --local`, which runs a cell on the workers and then in the notebook."""

import ast
import inspect
from dataclasses import replace
from types import CodeType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from hvdnb.client.cell import Cell
from hvdnb.client.session import Session
from hvdnb.errors import UsageError


def run_on_both_sides(cell: Cell, session: Session, shell: InteractiveShell) -> None:
    """The workers come first, so a cell that fails there leaves the notebook as it was."""
    code = _compile(cell.source, shell)
    pulled: dict[str, Any] = {}
    # What -o pulls is bound last, over the notebook's own value of that name.
    session.run_cell(cell if cell.background else replace(cell, deliver=pulled.update))
    try:
        exec(code, shell.user_global_ns, shell.user_ns)
    except Exception as error:
        state = "was started" if cell.background else "has run"
        error.add_note(f"This failed in the notebook (--local). On the workers, the cell {state}.")
        raise
    finally:
        if not cell.background:
            cell.deliver(pulled)


def _compile(source: str, shell: InteractiveShell) -> CodeType:
    python = shell.transform_cell(source)
    # Cached, so that tracebacks and AutoGraph find the lines.
    name = shell.compile.cache(python, shell.displayhook.prompt_count, raw_code=source)
    code = compile(python, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    if code.co_flags & inspect.CO_COROUTINE:
        raise UsageError("--local cannot run `await` in the notebook. Give it a cell of its own.")
    return code
