"""What a cell can do to its own process, none of which may cost the variables."""

import time

import numpy as np
import pytest

from hvdnb import CellError, UsageError


def assert_kept(plain):
    assert plain.run("kept, hvd.allgather_object(r)") == [("kept", [0, 1])] * 2


@pytest.mark.parametrize("source", ["exit()", "if r: quit()", "exit", "sys.exit(3)"])
def test_exit_is_an_error_in_the_cell(plain, source):
    with pytest.raises((CellError, UsageError), match=r"%hvd stop|SystemExit"):
        plain.run(source)
    time.sleep(0.3)  # IPython would leave its loop a moment later.
    assert_kept(plain)


def test_a_handler_raises_in_its_cell_and_is_harmless_after_it(plain):
    plain.run("""
import signal
def ring(*_):
    rings.append(1)
    raise TimeoutError("too late")
rings = []
signal.signal(signal.SIGALRM, ring)
assert signal.getsignal(signal.SIGALRM) is ring
""")
    with pytest.raises(CellError, match="too late"):
        plain.run("signal.setitimer(signal.ITIMER_REAL, 0.01); time.sleep(60)", ranks=0)
    plain.run("rings.clear(); signal.setitimer(signal.ITIMER_REAL, 1)")
    time.sleep(1.5)
    assert plain.run("rings") == [[1], [1]]
    assert "too late" in plain.logs(1)


@pytest.mark.parametrize(
    ("before", "inside"),
    [("", "signal.SIG_DFL"), ("signal.SIG_IGN", ""), ("lambda *_: None", "")],
)
def test_a_changed_sigint_still_frees_the_rank(plain, before, inside):
    plain.run("import signal" + (f"; signal.signal(signal.SIGINT, {before})" if before else ""))
    change = f"signal.signal(signal.SIGINT, {inside})\n" if inside else ""
    with pytest.raises(CellError, match="ZeroDivisionError"):
        plain.run(f"{change}if r: time.sleep(0.1); 1 / 0\ntime.sleep(300)")
    assert_kept(plain)


def test_standard_input_is_empty_on_every_rank(plain):
    source = "import subprocess; sys.stdin.read(), subprocess.check_output('cat')"
    assert plain.run(source) == [("", b"")] * 2


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("how", ["push", "scatter"])
def test_data_that_a_rank_cannot_allocate_is_refused(plain, rank, how):
    plain.run("import psutil, resource; large = 'before'")
    limit = "resource.setrlimit(resource.RLIMIT_AS, ({}, resource.RLIM_INFINITY))"
    plain.run(limit.format("psutil.Process().memory_info().vms + 200 * 2**20"), ranks=rank)
    try:
        with pytest.raises(UsageError, match=f"no memory for .* on rank {rank}, so nothing"):
            getattr(plain, how)(large=np.zeros(480 * 10**6, np.uint8))
    finally:
        plain.run(limit.format("resource.RLIM_INFINITY"))
    assert plain.run("large") == ["before"] * 2
    assert_kept(plain)
