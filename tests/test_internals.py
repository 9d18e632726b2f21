"""`hvdnb.internals` lists all that hvdnb patches or reads in other libraries' private parts."""

import ast
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import hvdnb
from hvdnb.internals.horovod import HOROVOD, HOROVOD_TORCH
from hvdnb.internals.jupyter import IPYKERNEL, IPYPARALLEL, IPYTHON
from hvdnb.internals.keras import KERAS, KERAS_2
from hvdnb.internals.python import NUMPY, PYTHON
from hvdnb.internals.tensorflow import TENSORFLOW
from hvdnb.internals.torch import TORCH, TORCH_ON_DEMAND

LIBRARIES = [HOROVOD, IPYKERNEL, IPYPARALLEL, IPYTHON, KERAS, KERAS_2, NUMPY, PYTHON, TENSORFLOW]
LIBRARIES += [HOROVOD_TORCH, TORCH, TORCH_ON_DEMAND]
PACKAGE = Path(hvdnb.__file__).parent
TREES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
# Public in spite of their looks, or ends of longer names.
NOT_PRIVATE = {"_asdict", "_exit", "_replace", "_a", "_args", "_end", "_batch_end", "_function"}
NOT_PRIVATE |= {"_agent", "_no_tree_spawn", "_num_concurrent", "_keep_fqdn_hostnames"}
NOT_PRIVATE |= {"_dynamic_ip", "_if_include", "_step", "_by_rank", "_hooks"}
NOT_PRIVATE |= {"_average", "_gradient_accumulator", "_exclude_from", "_output_shapes"}


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def own_names():
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and is_self(node.value):
            yield node.attr
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def private_uses(tree):
    for node in ast.walk(tree):
        name = ""
        if isinstance(node, ast.Attribute) and not is_self(node.value):
            name = node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            name = node.value
        if re.fullmatch(r"_[A-Za-z]\w*", name) and not name.startswith("_hvdnb"):
            yield name


def test_every_private_name_in_the_source_is_listed():
    tables = [table for each in LIBRARIES for table in (each.private_names, each.patches)]
    known = {name for table in tables for names in table.values() for name in names.split()}
    known |= set(own_names()) | NOT_PRIVATE
    found = {(path.name, name) for path, tree in TREES.items() for name in private_uses(tree)}
    assert {(file, name) for file, name in found if name not in known} == set()


def test_no_library_is_patched_past_its_list():
    targets = set()
    for path, tree in TREES.items():
        imports = (n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom))
        imported = {(a.asname or a.name).partition(".")[0] for n in imports for a in n.names}
        for node in ast.walk(tree):
            target = None
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                target = node.value
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
                target = node.args[0]
            # What a call returns is an object, and not a part of a library.
            if not target or any(isinstance(part, ast.Call) for part in ast.walk(target)):
                continue
            if re.match(r"\w*", ast.unparse(target))[0] in imported - {"sys"}:
                targets.add((path.name, ast.unparse(node)))
    assert targets == set()


@pytest.mark.parametrize("library", [IPYKERNEL, IPYPARALLEL, IPYTHON, NUMPY, PYTHON])
def test_a_name_that_has_gone_is_an_error(library):
    library.check()
    owner = next(iter(library.private_names))
    for table in ({owner: "_renamed_meanwhile"}, {f"{owner}Moved": "_x"}):
        with pytest.raises(hvdnb.SetupError, match=r"no longer has .*(_renamed|Moved)"):
            replace(library, private_names=table).check()


def test_a_patch_needs_its_entry_and_its_original():
    owner = SimpleNamespace(unlisted=1)
    with pytest.raises(LookupError, match="Add unlisted"):
        KERAS.patch(owner, "unlisted", 2)
    with pytest.raises(hvdnb.SetupError, match=r"no longer has _moments.*pip install"):
        KERAS.patch(owner, "_moments", 2)
    assert vars(owner) == {"unlisted": 1}
