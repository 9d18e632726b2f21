"""Workers with --framework none: the worker's own machinery, on MPI alone."""

import sys

import numpy as np
import pytest
from support import after, interrupt_when

import hvdnb


def assert_in_step(cluster):
    assert cluster.run("hvd.allgather_object((kept, r))") == [[("kept", 0), ("kept", 1)]] * 2


def test_no_framework_is_loaded(plain):
    loaded = "{'tensorflow', 'keras', 'horovod'} & set(sys.modules)"
    assert (
        plain.run(f"from mpi4py import MPI; MPI.COMM_WORLD.allreduce(r + 1), {loaded}")
        == [(3, set())] * 2
    )


def test_code_for_torchrun_is_told_of_the_framework(plain):
    with pytest.raises(hvdnb.CellError, match="start the workers with --framework torch"):
        plain.run("os.environ['LOCAL_WORLD_SIZE']")


def test_shard_once_and_progress(plain, tmp_path, capsys):
    plain.push(x=np.arange(5), path=tmp_path / "calls")
    found = plain.run(
        "def download():\n"
        "    with open(path, 'a') as file: file.write('x')\n"
        "    return 7\n"
        "[int(row) for row in hvdnb.progress(hvdnb.shard(x), 'rows')], hvdnb.once(download)"
    )
    assert sorted(found[0][0] + found[1][0]) == [0, 1, 2, 3, 4]
    assert [value for _, value in found] == [7, 7] and (tmp_path / "calls").read_text() == "x"
    assert "rows  step" in capsys.readouterr().err


@pytest.mark.parametrize(
    "source",
    [
        "hvd.broadcast_object('b') if r else hvd.allgather_object('g')",
        "hvd.broadcast_object(r, root_rank=r)",
        "hvd.broadcast_object(r, root_rank=1 - r)",
        "hvd.allgather_object(r, name=str(r))",
    ],
)
def test_calls_that_differ_between_the_ranks_are_an_error(plain, source):
    with pytest.raises(hvdnb.CellError, match="out of step"):
        plain.run(source)
    assert plain.run("hvd.broadcast_object(r, 1, name='same')") == [1, 1]


def test_large_objects_travel_between_the_ranks(plain):
    found = plain.run("hvd.broadcast_object(np.full(3_000_000, r + 1), root_rank=1).sum()")
    assert found == [6_000_000] * 2


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("if r: raise KeyError('k')\nhvd.allgather_object(r)", "^rank 1 failed"),
        ("if r: hvd.allgather_object(r)", "out of step"),
        ("hvd.allreduce(1)", "With --framework none there is no hvd.allreduce"),
        ("hvdnb.fit", "hvdnb.fit needs TensorFlow"),
    ],
)
def test_a_fault_frees_all_ranks_and_is_named(plain, source, words):
    with pytest.raises(hvdnb.HvdnbError, match=words):
        plain.run(source)
    assert_in_step(plain)


def test_an_interrupt_frees_a_waiting_rank(plain):
    with interrupt_when(after(0.5)), pytest.raises(KeyboardInterrupt):
        plain.run("if r: time.sleep(100)\nhvd.allgather_object(r)")
    assert_in_step(plain)


@pytest.mark.parametrize("option", [{"legacy_keras": True}, {"strategy": "tf"}])
def test_tensorflows_options_are_refused(option):
    with pytest.raises(hvdnb.UsageError, match="needs TensorFlow"):
        hvdnb.Cluster(framework="none", **option)


def test_an_environment_without_tensorflow(tmp_path):
    from sandbox import Sandbox

    sandbox = Sandbox(tmp_path)
    for entry in sandbox.packages.iterdir():
        if entry.name.startswith(("tensorflow", "keras", "tf_keras")):
            entry.unlink()
    program = """
import hvdnb, importlib.util, numpy as np
assert not any(map(importlib.util.find_spec, ["tensorflow", "keras", "horovod"]))
with hvdnb.Cluster(workers=2, framework="none") as cluster:
    cluster.scatter(x=np.arange(5))
    print(cluster.run("hvd.allgather_object(int(x.sum()))")[0], cluster.gather("x"))
"""
    assert "[3, 7] [0 1 2 3 4]" in sandbox.run(program)
    assert sandbox.python != sys.executable and not sandbox.horovod_entries()
