"""Typed messages, and the files by which a notebook learns why its workers have ended."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdnb.agent import messages
from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import ClusterError, EndReason
from hvdnb.protocol import codec
from hvdnb.protocol.endings import END_FILE, Ending


@given(st.sampled_from(EndReason), st.text(st.characters()))
def test_an_ending_crosses_the_launchers_output_on_one_line(reason, text):
    (line,) = Ending(reason, text).as_line().decode().strip("\n").split("\n")
    assert Ending.from_line(line) == Ending(reason, text)


def test_the_reason_does_not_depend_on_the_words(tmp_path):
    Ending.of(ClusterError("were stopped", reason=EndReason.WORKER_DIED)).write(tmp_path)
    assert not Ending.read(tmp_path).as_error().reason.is_deliberate


def test_an_earlier_releases_ending_is_read(tmp_path):
    (tmp_path / END_FILE).write_text("The workers were stopped.")
    assert Ending.read(tmp_path).text == "The workers were stopped."


def test_options_and_odd_file_names_reach_an_agent_unchanged():
    spec = ClusterSpec.from_options({"hosts": "me@a:2,b:1", "gpus": "none", "env": "A=b"})
    welcome = messages.Welcome(spec, {"GONE": None}, "/caf\udce9", "3.11", True, False)
    assert codec.decode(codec.encode(welcome), messages.ToAgent) == welcome


@pytest.mark.parametrize(
    "text",
    ['{"type": "dance"}', '{"type": "writefile", "name": 3, "text": ""}', '{"type": "stop"}'],
)
def test_a_message_that_is_not_defined_is_refused(text):
    with pytest.raises(ValueError, match=r"type|Expected|missing"):
        codec.decode(text, messages.ToAgent)
