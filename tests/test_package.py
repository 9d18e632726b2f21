import ast
import subprocess
import sys
from pathlib import Path

import pytest

import hvdnb


def test_the_notebook_side_loads_neither_tensorflow_nor_mpi():
    code = (
        "import sys, hvdnb, hvdnb.jupyter.view, hvdnb.cli.main; hvdnb.Cluster, hvdnb.current\n"
        "print({'tensorflow', 'keras', 'horovod', 'mpi4py'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    "name",
    [
        "fit",
        "evaluate",
        "predict",
        "verify",
        "shard",
        "adapt",
        "steps",
        "rank0",
        "once",
        "check_sync",
    ],
)
def test_worker_functions_say_where_they_run(name):
    with pytest.raises(hvdnb.UsageError, match="%%hvd"):
        getattr(hvdnb, name)(*[None] * (2 if name in ("predict", "verify", "adapt") else 1))


def test_the_public_names_are_typed_for_users():
    assert sorted(hvdnb._HOMES) == sorted(hvdnb.__all__)
    assert (Path(hvdnb.__file__).parent / "py.typed").exists()
    tree = ast.parse(Path(hvdnb.__file__).read_text())
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    for_checkers = {alias.name: node.module for node in imports for alias in node.names}
    assert {
        name: f"hvdnb.{home}" for name, home in hvdnb._HOMES.items()
    }.items() <= for_checkers.items()


def test_every_module_and_public_class_says_what_it_is_for():
    silent = []
    for path in Path(hvdnb.__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_text())
        classes = [n for n in tree.body if isinstance(n, ast.ClassDef) and n.name[0] != "_"]
        silent += [(path.name, n) for n in [tree, *classes] if not ast.get_docstring(n)]
    assert silent == []
