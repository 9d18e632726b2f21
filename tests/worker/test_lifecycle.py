import os

import pytest
from site_build import site_horovod
from support import assert_healthy, pretend_tensorflow

import hvdnb
from hvdnb import CellError

PRELUDE = "import tensorflow as tf; r, t, kept = hvd.rank(), tf.ones(2), 'kept'"


@pytest.mark.parametrize(
    "source",
    [
        "hvd.shutdown(); hvd.init()",
        "hvd.init(); hvd.init()",
        "if r: hvd.shutdown()",
        "import horovod.keras as k; k.shutdown(); k.init()",
        "from mpi4py import MPI; hvd.init(MPI.COMM_WORLD); hvd.init([0, 1])",
    ],
)
def test_the_users_init_and_shutdown_are_harmless(cluster, source):
    assert cluster.run(f"{source}\nfloat(hvd.allreduce(t)[0])") == [1, 1]
    assert_healthy(cluster)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("hvd.init([0])", "process_set="),
        ("hvd.init(process_sets=[hvd.ProcessSet([0, 7])])", "from 0 to 1"),
        ("hvd.init(process_sets=[[0]])", "hvd.ProcessSet"),
    ],
)
def test_a_bad_init_does_not_spoil_later_ones(cluster, source, words):
    with pytest.raises(CellError, match=words):
        cluster.run(source)
    assert_healthy(cluster)


@pytest.mark.parametrize(
    "call",
    [
        "allreduce(own(), op=hvd.Sum",
        "grouped_allreduce([own()], op=hvd.Sum",
        "allgather(own()",
        "broadcast(own(), 1",
    ],
)
def test_a_graphs_collective_runs_every_time_also_on_constants(cluster, call):
    source = f"""
count = tf.Variable([0.0])
own = lambda: count + 0 if r else tf.zeros(1)
traced = tf.function(lambda: tf.reduce_sum(hvd.{call}, name="own")), autograph=False)
[float(traced()) for _ in range(2) if count.assign_add([1.0]) is not None][-1]
"""
    assert cluster.run(source) == [2, 2]


def test_a_failure_inside_a_fit_mentions_an_untested_tensorflow(cluster, tmp_path):
    source = (
        "m = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]); m.compile('sgd', 'mse')"
    )
    source += "\nhvdnb.fit(m, np.ones((4, 3)), np.ones(4))"
    with pytest.raises(CellError) as tested:
        cluster.run(source)
    pretend_tensorflow(tmp_path, "2.99.0")
    with pytest.raises(
        CellError, match=r"not been tested with TensorFlow 2\.99\.0.*2\.16 to 2\.22"
    ):
        cluster.run(f"sys.path.insert(0, {str(tmp_path)!r})\n{source}")
    cluster.run(f"sys.path[:] = [entry for entry in sys.path if entry != {str(tmp_path)!r}]")
    assert "tested" not in str(tested.value)


def test_process_sets_outlive_cells_and_faults(clusters):
    cluster = clusters(4)
    cluster.run("even = hvd.ProcessSet([0, 2]); hvd.init(process_sets=[even])")
    cluster.run("hvd.init(process_sets='dynamic'); odd = hvd.add_process_set([1, 3])")
    cluster.run(
        "mine = odd if r % 2 else even\n"
        "total = tf.function(lambda: hvd.allreduce(t * r, op=hvd.Sum, process_set=mine)[0])"
    )
    assert cluster.run("float(total())") == [2, 4, 2, 4]
    with pytest.raises(CellError):
        cluster.run("if r == 3: 1 / 0\ntotal()")
    # A traced function holds the number of a removed set, which must not mean another one.
    cluster.run("hvd.remove_process_set(even); low = hvd.add_process_set([0, 1])")
    assert cluster.run("float(total())") == [2, 4, 2, 4]
    assert cluster.run("even.process_set_id, low.size()") == [(None, 2)] * 4


def test_ranks_of_a_set_go_on_after_the_others_have_finished(clusters):
    source = """
pair = hvd.add_process_set([2, 3])
if r == 2: time.sleep(4)
float(hvd.allreduce(t * r, process_set=pair)[0]) if pair.included() else None
"""
    assert clusters(4).run(source) == [None, None, 2.5, 2.5]


def test_process_sets_from_a_split_communicator(clusters):
    source = """
from mpi4py import MPI
half = hvd.ProcessSet(MPI.COMM_WORLD.Split(r // 2))
hvd.init(MPI.COMM_WORLD, process_sets=[half])
float(hvd.allreduce(t * r, op=hvd.Sum, process_set=half)[0])
"""
    assert clusters(4).run(source) == [1, 1, 5, 5]


def test_ranks_that_add_different_sets_are_refused(clusters):
    cluster = clusters(4)
    with pytest.raises(CellError, match="different process sets"):
        cluster.run("hvd.add_process_set([0, 1, 2] if r else [1, 2, 3])")
    assert_healthy(cluster)


def test_join_evens_out_loops_and_survives_being_abandoned(cluster):
    joined = (
        "sums = [float(hvd.allreduce(t, op=hvd.Sum)[0]) for _ in range(1 + r)]; hvd.join(); sums"
    )
    assert cluster.run(joined) == [[2], [2, 1]]
    with pytest.raises(CellError):
        cluster.run("if r: time.sleep(0.3); 1 / 0\nhvd.join()")
    assert_healthy(cluster)
    assert cluster.run(joined) == [[2], [2, 1]]


@pytest.mark.long
@pytest.mark.slow
def test_the_users_settings_win_and_a_fusion_threshold_survives_many_inits(monkeypatch):
    monkeypatch.setenv("OMPI_MCA_mpi_yield_when_idle", "0")
    with hvdnb.Cluster(workers=2, fusion_threshold="8MB", env="OMP_NUM_THREADS=3") as cluster:
        cluster.run(PRELUDE)
        for _ in range(5):
            assert_healthy(cluster)
        environment = cluster.run("import os; dict(os.environ)")[0]
    names = ["HOROVOD_FUSION_THRESHOLD", "HOROVOD_CYCLE_TIME", "OMPI_MCA_mpi_yield_when_idle"]
    assert [environment[name] for name in [*names, "OMP_NUM_THREADS"]] == [
        "8388608",
        "0.2",
        "0",
        "3",
    ]


@pytest.mark.system
@pytest.mark.timeout(900)
@pytest.mark.long
def test_guards_for_a_horovod_that_hvdnb_did_not_build():
    path = os.pathsep.join([str(site_horovod()), os.environ.get("PYTHONPATH", "")])
    with hvdnb.Cluster(workers=2, fusion_threshold="8MB", env={"PYTHONPATH": path}) as cluster:
        assert "cycle time is not used" in cluster.status()
        cluster.run(PRELUDE)
        for source, words in [
            ("hvd.join()", "hvdnb setup --force"),
            ("if r: 1 / 0\nhvd.allreduce(t)", "ZeroDivisionError"),
            ("if r: hvd.allreduce(t)", "rank 0: finished"),
            ("if r: tf.function(lambda: tf.function(hvd.allreduce)(t))()", "rank 0: finished"),
        ]:
            with pytest.raises(CellError, match=words):
                cluster.run(source)
            assert_healthy(cluster)
        assert cluster.run("import time; time.sleep(5 * r); float(hvd.allreduce(t)[0])") == [1, 1]
