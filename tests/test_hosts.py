import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdnb import UsageError
from hvdnb.config.hosts import Host, expand_counts, expand_nodes, parse_hosts, read_hostfile


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("g2-[08-11]", "g2-08 g2-09 g2-10 g2-11"),
        ("a,b[001,004-005],c", "a b001 b004 b005 c"),
        ("z,n[9-10].lab", "z n9.lab n10.lab"),
        ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
    ],
)
def test_node_lists(text, names):
    assert expand_nodes(text) == names.split()


@given(st.integers(0, 2000), st.integers(0, 40), st.integers(1, 5))
def test_padding_is_kept(first, more, width):
    expected = [f"n{number:0{width}}" for number in range(first, first + more + 1)]
    assert expand_nodes(f"n[{expected[0][1:]}-{expected[-1][1:]}]") == expected


@pytest.mark.parametrize(
    "text", ["", "a[", "a]", "a[]", "a[2-1]", "a[x]", "a[1-]", "a[[1]]", "a[1-99999999]"]
)
def test_a_malformed_node_list_is_refused(text):
    with pytest.raises(UsageError, match="does not name hosts"):
        expand_nodes(text)


def test_task_counts():
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]
    for text in ("", "2(x", "2(x0)", "2,,1", "x3"):
        with pytest.raises(UsageError, match="task counts"):
            expand_counts(text)


@pytest.mark.parametrize(
    "value",
    [
        "a:2,b:1",
        "a : 2, b",
        "a,b,a",
        "a:2 b:1,",
        ["a:2", "b"],
        {"a": 2, "b": 1},
        [["a", 2, None], "b"],
    ],
)
def test_spellings_of_hosts(value):
    assert parse_hosts(value) == (Host("a", 2), Host("b", 1))


def test_bare_names_leave_the_counts_open():
    assert parse_hosts("me@n[1-2]") == (Host("me@n1"), Host("me@n2"))


@given(st.text("ab12:,[]-@ ;$'=\n", max_size=12))
def test_any_text_gives_plain_names_or_a_usage_error(text):
    try:
        hosts = parse_hosts(text)
    except UsageError:
        return
    for host in hosts:
        assert host.address[0] != "-" and set(host.address) <= set("ab12-@")


@pytest.mark.parametrize(
    "content",
    [
        b"a slots=2\nb slots=1\n",
        b"a:2\nb",
        b"a\na\nb\n",
        b"\xef\xbb\xbf# the lab\r\n\r\n  a\tslots = 2  max_slots=4 # big\r\nb:1:ifhn=b-ib\r\n\r\n",
    ],
)
def test_spellings_of_hostfiles(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    assert read_hostfile(tmp_path / "hosts") == (Host("a", 2), Host("b", 1))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"a\nb slot=2", "line 2: 'slot=2' is not known"),
        (b"a slots=two", "line 1: 'two' is not a count"),
        (b"a 2", "line 1: '2' is not known"),
        (b"a,2", "line 1: .* one host a line"),
        (b"-oProxyCommand", "line 1: .* does not name hosts"),
        (b"# none\n", "names no host"),
        ("a:2".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_bad_hostfile_is_refused_by_line(tmp_path, content, words):
    (tmp_path / "hosts").write_bytes(content)
    with pytest.raises(UsageError, match=words):
        read_hostfile(tmp_path / "hosts")
