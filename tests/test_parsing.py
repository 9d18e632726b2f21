import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdnb import UsageError
from hvdnb.config.arguments import split_line, start_options
from hvdnb.config.spec import ClusterSpec
from hvdnb.config.values import (
    format_indices,
    parse_count,
    parse_duration,
    parse_indices,
    parse_size,
    part_of,
)
from hvdnb.jupyter.parsers import CELL, command_parser


def spec_of(line):
    return ClusterSpec.from_options(start_options(command_parser("start").parse(split_line(line))))


@given(st.sets(st.integers(0, 300), min_size=1))
def test_indices_round_trip(indices):
    assert parse_indices(format_indices(indices)) == tuple(sorted(indices))


@given(
    st.sampled_from([parse_count, parse_duration, parse_indices, parse_size]), st.text(max_size=12)
)
def test_any_text_is_parsed_or_refused_by_name(parse, text):
    try:
        assert parse(text) is not None
    except UsageError as error:
        assert repr(text) in str(error)


@given(st.integers(0, 200), st.integers(1, 9))
def test_parts_cover_all_rows_in_order(count, ranks):
    parts = [range(count)[part_of(count, rank, ranks)] for rank in range(ranks)]
    assert [row for part in parts for row in part] == list(range(count))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


@given(st.lists(st.text(max_size=8), max_size=5))
def test_quoted_words_survive_splitting(words):
    assert split_line(shlex.join(words) + "  # it's a comment") == words


def test_the_magic_and_python_spell_options_alike():
    line = (
        "-n 2 --cpus 0-1 --idle-timeout 30m --fusion-threshold 128MB --env A=b#c --mpi-args '--x 1'"
    )
    options = {"workers": 2, "cpus": [1, 0], "idle_timeout": 1800, "fusion_threshold": 2**27}
    spec = ClusterSpec.from_options(options | {"env": {"A": "b#c"}, "mpi_args": ["--x", "1"]})
    assert spec_of(line) == spec == ClusterSpec.from_options(vars(spec))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-n 0", "1 or more"),
        ("-n two", "whole number"),
        ("--wrokers 2", "Did you mean --workers?"),
        ("-n", "expected one argument"),
        ("--cpus 3-1", "like 0,2-3"),
        ("--fusion-threshold 64", "with a unit"),
        ("--idle-timeout soon", "like 90s"),
        ("--name ../x", "Use letters"),
        ("--env NOT_SET_ANYWHERE", "Give its value"),
        ("-n 2 --per-socket 1", "Give one of them"),
        ("--env 'A=1", "quotes"),
    ],
)
def test_bad_start_options_name_the_remedy(line, words):
    with pytest.raises(UsageError) as caught:
        spec_of(line)
    assert words in str(caught.value)


def test_cell_flags():
    arguments = CELL.parse(split_line("--targets 0 -i a, b -i c -o m --show 1"))
    assert (arguments.ranks, arguments.input, arguments.show) == ("0", ["a,", "b", "c"], 1)
