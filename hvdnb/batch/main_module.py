"""Runs code as a program's `__main__`, in a process that has another purpose."""

import ast
import atexit
import gc
import importlib.util
import linecache
import sys
import threading
from types import ModuleType
from typing import Any


def new_main(**names: Any) -> dict[str, Any]:
    """Returns its namespace. Pickling finds the user's classes through this module."""
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(names)
    return vars(module)


def run_script(source: bytes, path: str, argv: list[str]) -> None:
    """Takes the text, since the file need not exist on this host."""
    lines = importlib.util.decode_source(source).splitlines(keepends=True)
    linecache.cache[path] = (len(source), None, lines, path)
    namespace, threads = new_main(__file__=path), set(threading.enumerate())
    sys.argv = argv
    atexit._clear()  # The worker's own handlers are not the script's to run.
    try:
        exec(compile(source, path, "exec", dont_inherit=True), namespace)
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise
    for thread in set(threading.enumerate()) - threads:
        # An idle pool's threads end only with the interpreter.
        if not thread.daemon and not thread.name.startswith("ThreadPoolExecutor"):
            thread.join()
    end_main(namespace)


def end_main(namespace: dict[str, Any]) -> None:
    """What the interpreter's exit would do: call the handlers, and close the files left open."""
    atexit._run_exitfuncs()
    namespace.clear()
    gc.collect()


def run_cell(
    code: str, path: str, first_line: int, namespace: dict[str, Any], show: bool = True
) -> None:
    """Shows the last expression's value, as a notebook does."""
    tree = ast.parse("\n" * (first_line - 1) + code, path)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr) or _has_semicolon(last, code, first_line):
        exec(compile(tree, path, "exec", dont_inherit=True), namespace)
        return
    tree.body.pop()
    exec(compile(tree, path, "exec", dont_inherit=True), namespace)
    value = eval(compile(ast.Expression(last.value), path, "eval", dont_inherit=True), namespace)
    if show and value is not None:
        print(repr(value))


def _has_semicolon(last: ast.Expr, code: str, first_line: int) -> bool:
    line = code.split("\n")[(last.end_lineno or 0) - first_line]
    return line.encode()[last.end_col_offset :].lstrip().startswith(b";")
