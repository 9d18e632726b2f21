import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from support import (
    after,
    assert_healthy,
    assert_in_time,
    eventually,
    folder_of,
    interrupt_when,
    long,
    processes_of,
)
from testbed.memory_limit import limited_group

import hvdnb
from hvdnb import ClusterError
from hvdnb.client import registry


def interrupted(cluster, source, condition=None, within=3):
    with (
        interrupt_when(condition or after(0.7)) as sent,
        pytest.raises(KeyboardInterrupt) as caught,
    ):
        cluster.run(source)
    assert_in_time(time.monotonic() - sent[0], within)
    assert "keep their variables" in str(caught.value)
    assert_healthy(cluster)


@pytest.mark.parametrize(
    "source",
    [
        "time.sleep(300)",
        "if r: time.sleep(300)\nhvd.allreduce(t)",
        "while True: hvd.allreduce(t)",
        "hvd.allreduce(t) if r else hvd.allgather(t)",
        "import asyncio; await asyncio.sleep(300)",
        "!sleep 300",
        "while True: print('more')",
    ],
)
@pytest.mark.timing_bound
def test_an_interrupt_keeps_the_variables(cluster, source):
    interrupted(cluster, source)


@pytest.mark.timing_bound
def test_code_that_holds_the_gil_but_checks_for_signals(cluster):
    interrupted(cluster, "import re; re.match('(a+)+$', 'a' * 64 + 'b')", within=5)


@pytest.mark.parametrize("fit", ["hvdnb.fit(model, ", "model.fit("])
@pytest.mark.timing_bound
def test_training_stops_on_one_step_and_carries_on(cluster, fit):
    cluster.run("""
layers = keras.layers
model = keras.Sequential([keras.Input((3,)), layers.BatchNormalization(), layers.Dense(1)])
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), "mse")
x = np.random.default_rng(r).random((4000, 3))
""")

    def is_training():
        job = cluster._session.runner.job
        return job and any(task.lead.step > 20 for task in job.tasks.values())

    interrupted(cluster, f"{fit}x, x[:, 0], batch_size=4, epochs=1000)", is_training)
    first, second = cluster.run(
        "model.get_weights() + [v.numpy() for v in model.optimizer.variables]"
    )
    assert all(map(np.array_equal, first, second))
    (steps,) = set(cluster.run("int(model.optimizer.iterations)"))
    cluster.run(f"{fit}x[:8], x[:8, 0], batch_size=4); hvdnb.check_sync(model)")
    assert cluster.run("int(model.optimizer.iterations)") == [steps + 2] * 2 and steps > 20


@pytest.mark.timing_bound
def test_a_broken_off_keras_fit_does_not_block_a_later_cell(cluster):
    source = """
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile(hvd.DistributedOptimizer("sgd"), "mse")
model.fit(np.ones((10**6, 3)), np.ones(10**6), batch_size=4)
"""
    # An autotuned pipeline would by now sleep for five seconds before it can be freed.
    interrupted(cluster, source, after(7))
    began = time.monotonic()
    cluster.run("import gc; gc.collect()")
    assert_in_time(time.monotonic() - began, 2)


@pytest.mark.slow
def test_where_answers_from_native_code(clusters):
    cluster = clusters(4)
    cluster.run("if r == 3: time.sleep(300)\nhvd.allreduce(t)", background=True)
    assert eventually(lambda: "ranks 0-2:\n  Code, line 2" in cluster.where(), 5)
    assert "rank 3:\n  Code, line 1" in cluster.where()
    cluster.interrupt()
    with pytest.raises(KeyboardInterrupt):
        cluster.wait()
    assert cluster.where() == "ranks 0-3:\n  idle"


def test_a_raw_mpi_call_is_ended_by_a_restart(plain, capsys):
    old = folder_of(plain)
    with pytest.raises(ClusterError) as caught:
        plain.run("from mpi4py import MPI\nif r: raise KeyError('k')\nMPI.COMM_WORLD.Barrier()")
    assert "KeyError" in str(caught.value) and "were restarted" in str(caught.value)
    assert "rank 0 cannot be interrupted yet. In 3 s" in capsys.readouterr().err
    assert plain.run("kept, r") == [("kept", 0), ("kept", 1)]
    assert not processes_of(old)


def test_a_long_tensorflow_operation_gets_more_time_than_a_native_loop(cluster, capsys):
    source = """
slow = tf.data.Dataset.range(1).map(lambda x: tf.py_function(lambda: time.sleep(8) or 0, [], tf.int32))
options = tf.data.Options(); options.autotune.enabled = False
if r: time.sleep(1); raise KeyError("k")
next(iter(slow.prefetch(1).with_options(options)))
"""
    with pytest.raises(hvdnb.CellError, match="KeyError"):
        cluster.run(source)
    said = capsys.readouterr().err
    assert said.index("KeyError: 'k'") < said.index("In 21 s")  # Long before the cell ends.
    assert_healthy(cluster)


@pytest.mark.long
def test_a_native_loop_is_located_and_ended_by_a_restart(cluster):
    cluster.run("def spin(): sum(range(10**14))\nif r: spin()", background=True)
    assert eventually(lambda: "in spin\n  (in native code" in cluster.where(), 5)
    cluster.interrupt()
    with pytest.raises(ClusterError, match=r"rank 1 could not be interrupted within 6 s"):
        cluster.wait()
    assert cluster.run("r, kept") == [(0, "kept"), (1, "kept")]


@pytest.mark.parametrize(
    ("death", "words"),
    [("os.kill(os.getpid(), 9)", "SIGKILL"), long("import ctypes; ctypes.string_at(0)", "SIGSEGV")],
)
@pytest.mark.timing_bound
@pytest.mark.slow
def test_a_death_is_named_and_restart_works(cluster, death, words):
    began, old = time.monotonic(), folder_of(cluster)
    with pytest.raises(ClusterError, match=f"Rank 1 on {socket.gethostname()} .*{words}"):
        cluster.run(f"if r == 1:\n    {death}\nhvd.allreduce(t)")
    assert_in_time(time.monotonic() - began, 5)
    with pytest.raises(ClusterError, match="%hvd restart"):
        cluster.run("1")
    assert cluster.restart().run("hvd.size()") == [2, 2]
    assert not processes_of(old)


@pytest.fixture
def memory_limit():
    with limited_group() as members:
        yield members


@pytest.mark.system
def test_the_memory_limit_is_named(plain, memory_limit):
    worker = plain.run("os.getpid()")[1]
    memory_limit.write_text(str(worker))
    time.sleep(2.5)  # Its sentinel looks once a second which group the worker is in.
    with pytest.raises(ClusterError, match=r"Rank 1 on .*SIGKILL.*memory limit"):
        plain.run("if r: np.ones(10**9)\nhvd.allgather_object(0)")
    assert plain.recover().run("r, kept") == [(0, "kept"), (1, "kept")]


@pytest.mark.system
def test_the_memory_limit_of_another_process_is_not_blamed(plain, memory_limit):
    glutton = f"import os; open('{memory_limit}', 'w').write(str(os.getpid())); b'x' * 10**9"
    assert subprocess.run([sys.executable, "-c", glutton]).returncode == -9
    with pytest.raises(ClusterError, match="SIGKILL") as caught:
        plain.run("if r: os.kill(os.getpid(), 9)\nhvd.allgather_object(0)")
    assert "memory" not in str(caught.value)


@pytest.mark.parametrize("seconds", [0.05, 2.0])
@pytest.mark.timing_bound
def test_an_interrupted_start_leaves_nothing(seconds):
    before, known = registry.running(), set(processes_of(registry.new_folder().parent))
    with interrupt_when(after(seconds)) as sent, pytest.raises(KeyboardInterrupt):
        hvdnb.Cluster(workers=2).start()
    assert_in_time(time.monotonic() - sent[0], 3)
    assert registry.running() == before
    assert set(processes_of(registry.new_folder().parent)) <= known
