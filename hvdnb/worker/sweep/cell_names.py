"""Which variables a swept cell reads, and which are its own."""

import ast
from collections.abc import Iterable


class CellNames:
    """`swept` are the names that the sweep sets."""

    def __init__(self, python: str, swept: Iterable[str]) -> None:
        nodes = list(ast.walk(ast.parse(python)))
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
