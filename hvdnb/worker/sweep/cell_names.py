"""Which variables a swept cell reads, and which are its own."""

import ast
import math
from collections.abc import Collection


class CellNames:
    """`swept` are the names that the sweep sets."""

    def __init__(self, python: str, swept: Collection[str]) -> None:
        module = ast.parse(python)
        nodes = list(ast.walk(module))
        updated = {id(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
        # By name: the first line that does so.
        reads: dict[str, int] = {}
        assigns: dict[str, int] = {}
        for node in nodes:
            if isinstance(node, ast.Name):
                assigns_only = isinstance(node.ctx, ast.Store) and id(node) not in updated
                lines = assigns if assigns_only else reads
                lines[node.id] = min(node.lineno, lines.get(node.id, node.lineno))
        self.set_by_trial = {*assigns, *swept}
        # Those for which an earlier cell's value cannot matter.
        self.own = {n for n, line in assigns.items() if reads.get(n, line + 1) > line} | set(swept)
        self.inherited = reads.keys() - self.own
        self.unread = set(swept) - reads.keys()
        # By swept name: the line that replaces its value before the cell has read it.
        self.overwritten = {
            name: statement.lineno
            for statement in reversed(module.body)
            for name in _assigned_by(statement) & set(swept)
            if reads.get(name, math.inf) > (statement.end_lineno or 0)
        }


def _assigned_by(statement: ast.stmt) -> set[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
        return set()
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    nodes = [node for target in targets for node in ast.walk(target)]
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
