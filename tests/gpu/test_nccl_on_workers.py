"""Real workers, whose Horovod runs its NCCL code on the stand-in."""

import pytest
from gpu_support import pretending
from support import after, interrupt_when, long

from hvdnb import CellError, ClusterError

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def started(stand_in_core):
    with pretending(env={"STAND_IN_CORE": stand_in_core}) as cluster:
        cluster.run(
            "import os, time\nfrom core import Core\nr, kept = hvd.rank(), 'kept'\n"
            "core = Core(os.environ['STAND_IN_CORE'], r)"
        )
        yield cluster


@pytest.fixture
def ranks(started):
    yield started
    started.run("core['kernel_ms'] = core['init_ms'] = core['link_is_down'] = 0")
    assert started.run("kept, core.run(r + 1)") == [("kept", 3)] * 2


def test_one_init_at_the_start_serves_100_cells_and_an_error(ranks):
    assert "with NCCL. A trial sum was right" in ranks.status()
    (before, _) = ranks.run("core['inits']")
    for cell in range(100):
        assert ranks.run(f"core.run(r + {cell})") == [2 * cell + 1] * 2
    with pytest.raises(CellError, match="ZeroDivisionError"):
        ranks.run("1 / r\ncore.run(r)")
    assert before >= 1 and ranks.run("core.run(r), core['inits']") == [(1, before)] * 2


def test_running_out_of_memory_on_one_rank_frees_the_other(ranks):
    with pytest.raises(CellError, match="OOM when allocating") as caught:
        ranks.run("result = core.run(r, kind='gather', is_out_of_memory=r == 1)")
    assert caught.value.ranks == [1]
    assert ranks.run("'result' in globals()") == [False, False]


def test_a_lost_link_is_named(ranks):
    with pytest.raises(CellError, match="NCCL async error: remote process exited"):
        ranks.run("core['link_is_down'] = r\ncore.run(r)")


def test_an_interrupt_with_collectives_in_flight_keeps_the_communicators(ranks):
    before = ranks.run("core['kernel_ms'] = 300\ncore['aborts']")
    with interrupt_when(after(1)), pytest.raises(KeyboardInterrupt):
        ranks.run(
            "while True:\n    a, b = core.queue('a', r), core.queue('b', r, 'max')\n"
            "    assert (core.result(a), core.result(b)) == (1, 1)"
        )
    assert ranks.run("core['aborts']") == before


def test_an_interrupt_frees_a_kernel_that_never_ends(ranks):
    with interrupt_when(after(1)), pytest.raises(KeyboardInterrupt):
        ranks.run("core['kernel_ms'] = 10**9\nnever = core.run(r)")
    assert ranks.run("'never' in globals()") == [False, False]


def test_a_slow_init_is_no_stall(ranks):
    with pytest.raises(CellError):
        ranks.run("core.run(r, kind='gather', is_out_of_memory=True)")
    cell = """
core["init_ms"], before = 4500, core["inits"]
a, b = core.queue("a", r + 1), core.queue("b", r + 1, "max")
core.result(a), core.result(b), core["inits"] - before
"""
    assert ranks.run(cell) == [(3, 2, 1)] * 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("copies_nothing=1", r"a trial sum gave \d instead of 3, so gradients would be wrong"),
        long("scales_nothing=1", "instead of 1.5, so gradients would be wrong"),
        long("has_one_card=1", "Ranks 0-1 have the same GPU.*--per-gpu 2"),
        long("has_old_driver=1", "the driver is for CUDA 11, and Horovod was built with CUDA 12"),
        long("init_ms=100000", "NCCL has not answered.*NCCL_P2P_DISABLE"),
    ],
)
def test_the_start_refuses_gpus_that_do_not_work(stand_in_core, fault, message):
    with pytest.raises(ClusterError, match=message):
        pretending(env={"STAND_IN_CORE": stand_in_core, "STAND_IN_FAULT": fault}).start()


def test_a_trials_group_has_communicators_of_its_own(ranks):
    (before, _) = ranks.run("core['inits']")
    trials = ranks.sweep(lambda n: core.run(n), {"n": [5]})  # noqa: F821
    assert [(trial.result, trial.error) for trial in trials] == [(5, None)]
    assert ranks.run("core.run(r), core['inits']") == [(1, before + 1), (1, before)]
