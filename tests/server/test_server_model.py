import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from IPython.core.inputtransformer2 import TransformerManager
from IPython.utils.text import DollarFormatter
from staging import gpu_nodes

from hvdnb.agent.usage import Usage
from hvdnb.config.arguments import split_line, start_options
from hvdnb.config.start_line import read_line, write_line
from hvdnb.coordinator.state import State
from hvdnb.jupyter.parsers import command_parser
from hvdnb.jupyter.server import form, model
from hvdnb.jupyter.server.host_map import map_hosts
from hvdnb.jupyter.server.written_line import WrittenLine

AWKWARD = st.text("ax.$'\"\\{}#?!%-= é", min_size=1, max_size=12).map(str.strip).filter(bool)


def as_the_magic_reads(line):
    received = []

    class Shell:
        def run_line_magic(self, name, rest):
            received.append(DollarFormatter().vformat(rest, [], {"a": "WRONG", "x": "WRONG"}))

    exec(TransformerManager().transform_cell(f"{line}\npass"), {"get_ipython": Shell})
    command, *words = split_line(*received)
    return start_options(command_parser(command).parse(words))


@settings(max_examples=60)
@given(AWKWARD, AWKWARD, st.lists(AWKWARD, min_size=1, max_size=2))
@example("a", "--", ["--"])
@example("a", "${.", ["\\"])
@example("$a'", "--x={a}", ["$x{a}", "$$a?"])
def test_any_value_reaches_the_magic_as_it_was_typed(constraint, arguments, env):
    values = {"constraint": constraint, "sbatch_args": arguments, "env": env, "keep": True}
    assert as_the_magic_reads(write_line(values)) == values
    assert read_line(write_line(values)) == values
    assert WrittenLine(write_line(values)).values == values


def test_a_plain_line_is_as_one_would_type_it():
    values = {"keep": True, "no_bind": False, "name": " ", "workers": "2", "env": ["A=b", ""]}
    assert write_line(values) == "%hvd start -n 2 --env A=b --keep"


@pytest.mark.parametrize("rest", ["-n $count", "-n {count}", "--help", "--nonsense", "-H 'a"])
def test_a_line_that_only_the_kernel_can_judge_fills_nothing_in(rest, capsys):
    assert read_line(f"%hvd start {rest}") == {}
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"workers": "0"}, "--workers: '0' is not a count"),
        ({"launcher": "ssh"}, "ssh needs hosts"),
        ({"worker": "2"}, "Did you mean workers?"),
        ({"name": "a\nimport os"}, "Give one line of text"),
        ({"name": ["a"]}, "Give one line of text"),
        ({"keep": "yes"}, "--keep is a switch"),
    ],
)
def test_faulty_values_are_explained(values, words):
    assert words in form.check(values)["error"]


@given(st.text("-n2 ={}$'\"\\#\n", max_size=20), st.sampled_from(["", "--env ", "--keep ", "-H"]))
def test_a_line_with_its_own_values_is_unchanged(rest, option):
    line = f"%hvd start {option}{rest}"
    assert form.check(WrittenLine(line).values, line)["line"] == line


@pytest.mark.parametrize(
    ("rest", "changes", "expected"),
    [
        ("--keep  --workers 2  # it's two", {"workers": "3"}, "--keep  --workers 3  # it's two"),
        ("-n {n + 1} # c", {"name": "a"}, "-n {n + 1} --name a # c"),
        ("-n$n --keep", {"keep": False}, "-n$n"),
        ("-n {n}", {"workers": "{2 * n}"}, "-n {2 * n}"),
        ("-n {n}", {"workers": "4"}, "-n 4"),
        ("{flags} -n 2", {"workers": ""}, "{flags}"),
        ("--launcher ssh -H {hosts}", {"keep": True}, "--launcher ssh -H {hosts} --keep"),
        ("-n 2 \\\n    --name a", {"name": "b"}, "-n 2 \\\n    --name b"),
        ('--env "A=1" --env B=$b', {"env": ["B=$b", "C=3"]}, "--env B=$b --env C=3"),
        ("--mpi-args -v -n 2", {"workers": "1"}, "--mpi-args -v -n 1"),
    ],
)
def test_only_the_changed_options_are_rewritten(rest, changes, expected):
    line = f"%hvd start {rest}"
    verdict = form.check(form.describe(line)["values"] | changes, line)
    assert (verdict["line"], verdict["error"]) == (f"%hvd start {expected}", None)


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("-n {n} --threads many", "--threads: 'many' is not a count"),
        ("-n 2 --nonsense", "does not take --nonsense"),
        ("-n 2 -H 'a", "Check its quotes"),
        ("--help", "starts no workers"),
    ],
)
def test_a_fault_in_the_written_line_is_explained_and_not_dropped(rest, words, capsys):
    line = f"%hvd start {rest}"
    verdict = form.check(form.describe(line)["values"], line)
    assert verdict["line"] == line and words in verdict["error"]
    assert not capsys.readouterr().out


def test_use_is_mapped_to_sockets_cores_and_gpus():
    usage = {5: Usage(5, True, 1.5, 100, 0.9, 200), 6: Usage(6, True, None, 50, None, None)}
    (host,) = map_hosts(State(**gpu_nodes(1)), usage)
    second = host.sockets[1]
    assert [(r.rank, r.cpus, r.load, r.memory) for r in second.ranks[:3]] == [
        (4, "16-18", None, None),
        (5, "20-22", 0.5, 100),
        (6, "24-26", None, 50),
    ]
    assert second.cores[:8] == [0, 0, 0, None, 0.5, 0.5, 0.5, None]
    assert host.gpus[5] == model.GpuView("5", [5], 0.9, 200)


def test_typescript_mirrors_the_model():
    source = (Path(__file__).parents[2] / "extension/src/model.ts").read_text()
    assert f"FORMAT = {model.FORMAT};" in source
    for view in filter(is_dataclass, vars(model).values()):
        body = re.search(rf"interface {view.__name__} {{(.*?)}}", source, re.DOTALL)[1]
        assert re.findall(r"(\w+):", body) == [field.name for field in fields(view)]
    for name in ("Phase", "Action"):
        union = re.search(rf"type {name} =(.*?);", source, re.DOTALL)[1]
        assert tuple(re.findall(r"'(\w+)'", union)) == get_args(getattr(model, name))
