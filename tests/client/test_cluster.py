import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support import assert_healthy, folder_of, processes_of

import hvdnb
from hvdnb import ClusterError, UsageError
from hvdnb.protocol.requests import Reaches


def test_workers_are_pinned_with_matching_thread_pools(cluster):
    found = cluster.run("""(
        {frozenset(os.sched_getaffinity(int(task))) for task in os.listdir("/proc/self/task")},
        tf.config.threading.get_intra_op_parallelism_threads(),
        [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")],
        os.environ["MASTER_PORT"],
    )""")
    for placement, (masks, threads, place, port) in zip(
        cluster._session.runner.connection.placements, found, strict=True
    ):
        assert (masks, threads) == ({frozenset(placement.cpus)}, placement.threads)
        assert place == [str(placement.rank), str(placement.rank), "2", "127.0.0.1"]
        assert port == found[0][3]


def test_openmp_and_memory_follow_the_cores(cluster):
    names = ("OMP_NUM_THREADS", "KMP_BLOCKTIME", "KMP_AFFINITY")
    settings = cluster.run(f"[os.environ[name] for name in {names}]")
    policies = cluster.run("open('/proc/self/numa_maps').readline().split()[1]")
    for rank, placement in enumerate(cluster._session.runner.connection.placements):
        assert settings[rank] == [str(placement.threads), "1", "granularity=fine,compact,1,0"]
        nodes = {
            node.name
            for cpu in placement.cpus
            for node in Path(f"/sys/devices/system/cpu/cpu{cpu}").glob("node*")
        }
        assert policies[rank] == (f"prefer:{placement.numa}" if len(nodes) == 1 else "default")


def test_source_and_functions_give_results_by_rank(cluster):
    assert cluster.run("y = r + 5; y") == [5, 6]
    assert cluster.run(lambda a, b=0: a + b + len(os.environ["RANK"]), 1, b=2, ranks=[1]) == [4]
    assert cluster.run(eval("lambda: (hvd.rank(), y)", {})) == [(0, 5), (1, 6)]
    with pytest.raises(hvdnb.CellError, match=r"line \d+, in <lambda>"):
        cluster.run(lambda: 1 / 0)
    assert cluster.run("import threading; threading.Lock()") == [None, None]


def test_pushed_values_are_writable_and_keep_shared_references(cluster):
    array = np.arange(12.0).reshape(3, 4)
    cluster.push(a=array, b=[array, array.T, array[:, ::2], np.zeros(0)])
    assert cluster.run("a += r; b[0] is a") == [True, True]
    first, second = cluster.pull("a", all=True)
    assert np.array_equal(first, array) and np.array_equal(second, array + 1)
    assert np.array_equal(cluster.pull("b")[1], array.T)


@pytest.mark.xdist_group("training")  # It has four workers running.
@pytest.mark.parametrize("rows", [0, 1, 7])
def test_scatter_and_gather_keep_the_order(clusters, rows):
    cluster, array = clusters(4), np.arange(2 * rows).reshape(rows, 2)
    cluster.scatter(part=array, names=list("abcdefg"[:rows]))
    assert sum(cluster.run("part = part * 2; len(part)")) == rows
    assert np.array_equal(cluster.gather("part"), array * 2)
    assert cluster.gather("names") == list("abcdefg"[:rows])


@pytest.mark.xdist_group("training")
@pytest.mark.parametrize(("way", "rows"), [("push", 100_000), ("scatter", 25_000)])
def test_an_array_leaves_the_notebook_once(clusters, monkeypatch, way, rows):
    cluster, array, sent = clusters(4), np.ones(100_000), []
    link = cluster._session.runner.connection._link
    request = link.request

    def counting(engines, asked, buffers=()):
        sent.extend(len(engines) * buffer.nbytes for buffer in buffers)
        return request(engines, asked, buffers)

    monkeypatch.setattr(link, "request", counting)
    getattr(cluster, way)(ones=array)
    assert array.nbytes <= sum(sent) < 1.01 * array.nbytes
    assert cluster.run("ones.sum()") == [rows] * 4


@pytest.mark.parametrize("is_same_host", [True, False])
def test_a_large_push_goes_by_shared_memory_or_else_by_the_controller(
    cluster, monkeypatch, is_same_host
):
    array, sent = np.arange(7_000_001), []
    link = cluster._session.runner.connection._link
    request = link.request

    def counting(engines, asked, buffers=()):
        sent.extend(buffer.nbytes for buffer in buffers)
        if isinstance(asked, Reaches) and not is_same_host:
            asked = Reaches(asked.way._replace(token="another host's"))
        return request(engines, asked, buffers)

    monkeypatch.setattr(link, "request", counting)
    cluster.push(small="first", large=array)
    assert (sum(sent) == 0) == is_same_host
    check = "small, np.array_equal(globals().pop('large'), np.arange(7_000_001))"
    assert cluster.run(check) == [("first", True)] * 2


@pytest.mark.xdist_group("training")
def test_the_workers_of_a_host_share_a_pushed_array_until_one_writes(clusters):
    cluster, array = clusters(4), np.arange(25_000_000.0)
    cluster.run("import psutil; from hvdnb.worker.allocator import release")
    memory = "release(); psutil.Process().memory_full_info().pss"
    before = sum(cluster.run(memory))
    cluster.push(large=array)
    assert cluster.run("large.sum()") == [array.sum()] * 4
    grown = sum(cluster.run(memory)) - before
    assert 0.9 < grown / array.nbytes < 1.3
    cluster.run("if r != 2: large[r] = -1")
    firsts = [[-1, 1, 2, 3], [0, -1, 2, 3], [0, 1, 2, 3], [0, 1, 2, -1]]
    assert cluster.run("large[:4].tolist()") == firsts
    held = "del large; 'memfd:hvdnb' in open('/proc/self/maps').read()"
    assert cluster.run(held) == [False] * 4


def test_a_worker_that_cannot_reach_the_shared_array_gets_its_own(cluster):
    cluster.run(
        "from unittest import mock\n"
        "barred = mock.patch('hvdnb.worker.inbox._map_privately', return_value=None)\n"
        "barred.start() and None"
    )
    try:
        cluster.push(large=np.arange(1_000_000))
    finally:
        cluster.run("barred.stop()")
    assert cluster.run("large += r; int(globals().pop('large')[-1])") == [999_999, 1_000_000]


@pytest.mark.timeout(400)
@pytest.mark.long
def test_an_array_over_2_gib(cluster):
    array = np.zeros(2**31 + 1001, np.uint8)
    array[::4099], array[-1] = 3, 7
    cluster.push(big=array)
    assert np.array_equal(cluster.pull("big", rank=1), array)
    cluster.run("del big")


def test_refusals_leave_the_cluster_usable(cluster):
    too_large = np.broadcast_to(np.uint8(0), (17 * 2**30,))
    cluster.run("lock = __import__('threading').Lock(); huge = np.broadcast_to(0.0, (2**32,))")
    for attempt, words in [
        (lambda: cluster.push(a=1, lock=threading.Lock()), r"lock \(lock\) cannot be pickled"),
        (lambda: cluster.push(a=too_large), "limit of 16.0 GiB"),
        (lambda: cluster.pull("huge"), "limit of 16.0 GiB"),
        (lambda: cluster.pull("lock"), "cannot be pickled"),
        (lambda: cluster.pull("kepd"), "Did you mean kept"),
        (lambda: cluster.pull("kept", rank=2), "from 0 to 1"),
        (lambda: cluster.scatter(a=3), "push it whole"),
        (lambda: hvdnb.Cluster(wokers=2), "Did you mean workers"),
    ]:
        with pytest.raises(UsageError, match=words):
            attempt()
    assert_healthy(cluster)


def test_an_idle_cluster_uses_next_to_no_cpu(cluster):
    processes = processes_of(folder_of(cluster))

    def used():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = used()
    time.sleep(5)
    assert (used() - before) / 5 < 0.05


def test_a_launcher_that_fails_is_quoted_and_leaves_nothing():
    with pytest.raises(ClusterError, match="no-such-flag") as caught:
        hvdnb.Cluster(workers=2, mpi_args="--no-such-flag").start()
    assert not processes_of(str(caught.value).split()[-1])


def test_a_setting_that_mpi_cannot_start_with_is_explained():
    with pytest.raises(ClusterError, match=r"(?s)MPI could not start.*MPI_Init.*OMPI_MCA_btl"):
        hvdnb.Cluster(workers=2, framework="none", env={"OMPI_MCA_btl": "absent"}).start()


def test_a_crash_while_mpi_starts_is_explained(tmp_path):
    # Intel MPI dies like this of a network provider that it lacks.
    (tmp_path / "mpi4py").mkdir()
    (tmp_path / "mpi4py/__init__.py").touch()
    (tmp_path / "mpi4py/MPI.py").write_text("import ctypes; ctypes.string_at(0)")
    with pytest.raises(ClusterError, match=r"(?s)SIGSEGV.*MPI could not start.*--interface"):
        hvdnb.Cluster(workers=2, framework="none", env={"PYTHONPATH": str(tmp_path)}).start()


def test_workers_that_form_no_world_are_refused(tmp_path):
    # As a container or a foreign launcher does, this hides the launcher from the ranks.
    wrapper = tmp_path / "isolate"
    wrapper.write_text('#!/bin/sh\nexec env -i PATH="$PATH" HOME="$HOME" "$@"\n')
    wrapper.chmod(0o755)
    with pytest.raises(ClusterError, match=r"rank 0 of 1\. The launcher .* library \(Open MPI"):
        hvdnb.Cluster(workers=2, mpi_args=[wrapper]).start()
