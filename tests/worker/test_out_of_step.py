import time

import pytest
from support import assert_healthy, assert_in_time

from hvdnb import CellError

MODEL = """
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.01)), "mse")
x = np.random.rand(65, 3)
"""


def failure(cluster, source, within, **options):
    began = time.monotonic()
    with pytest.raises(CellError) as caught:
        cluster.run(source, **options)
    assert_in_time(time.monotonic() - began, within)
    assert_healthy(cluster)
    return caught.value


@pytest.mark.parametrize(
    "peer",
    [
        "hvd.allreduce(t)",
        "tf.function(lambda: hvd.allreduce(t))()",
        "hvd.broadcast_object('text', 1)",
        "time.sleep(300)",
        "while True: pass",
        "hvd.join()",
        "hvd.add_process_set([0])",
        "try: hvd.allreduce(t)\nexcept Exception as error: raise RuntimeError('wrapped') from error",
    ],
)
@pytest.mark.parametrize("workers", [2, 4])
@pytest.mark.timing_bound
def test_one_rank_raises(clusters, workers, peer, capsys):
    error = failure(clusters(workers), f'if r == 1: raise KeyError("k")\n{peer}', within=2)
    expected = "rank 1 failed:\n  Code, line 1\n    if r == 1: raise KeyError(\"k\")\nKeyError: 'k'"
    assert (str(error), error.ranks) == (expected, [1])
    assert capsys.readouterr().err == ""


@pytest.mark.timing_bound
def test_equal_tracebacks_are_merged(clusters):
    error = failure(clusters(4), "raise ValueError(r == 2)", within=2)
    assert str(error).count("Code, line 1") == 2
    assert "ranks 0-1,3 failed" in str(error) and "rank 2 failed" in str(error)


@pytest.mark.timing_bound
def test_equal_errors_inside_a_traced_function_are_merged(cluster):
    error = failure(cluster, "@tf.function\ndef f(): return t + tf.ones(3)\nf()", within=10)
    assert str(error).count("failed:") == 1 and "ipykernel" not in str(error)


@pytest.mark.parametrize("source", ["if r: sys.exit(3)", "%time if r: 1 / 0", "if r: input()"])
@pytest.mark.timing_bound
def test_other_ways_to_leave_a_cell(cluster, source):
    assert failure(cluster, f"{source}\nhvd.allreduce(t)", within=2).ranks == [1]


@pytest.mark.timing_bound
def test_uneven_loops(cluster):
    error = failure(cluster, "pass\nfor _ in range(3 + r): hvd.allreduce(t)", within=10)
    assert "rank 0: finished\nrank 1: waiting at\n  Code, line 2" in str(error)


@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.timing_bound
def test_uneven_shards_in_a_keras_fit(cluster, epochs):
    cluster.run(MODEL)
    source = f"model.fit(x[r::2], x[r::2, 0], batch_size=32, epochs={epochs})"
    message = str(failure(cluster, source, within=10))
    assert "in step 2 of epoch 1" in message and "has finished epoch 1 after step 1" in message
    assert source in message


@pytest.mark.timing_bound
def test_a_collective_in_a_cell_for_one_rank(cluster):
    error = failure(cluster, "hvd.allreduce(t)", within=10, ranks=0)
    assert "rank 1: finished" in str(error) and "rank 0: waiting at" in str(error)


@pytest.mark.timing_bound
def test_ranks_wait_in_different_collectives(cluster):
    message = str(failure(cluster, "if r: hvd.allgather(t)\nelse: hvd.allreduce(t)", within=10))
    assert "rank 0: waiting at\n  Code, line 2" in message
    assert "rank 1: waiting at\n  Code, line 1" in message


def test_a_slow_rank_is_waited_for(cluster, capsys):
    assert cluster.run("if r == 0: time.sleep(20)\nfloat(hvd.allreduce(t)[0])") == [1, 1]
    assert "waiting for rank 0" in capsys.readouterr().err


def test_a_long_graph_with_a_pending_collective_is_not_stuck(cluster):
    # Each rank queues one tensor at once, and the other only after seconds of computing.
    source = """
def busy():
    until = time.time() + 5
    while time.time() < until: pass
    return t

@tf.function
def crossed():
    early = hvd.allreduce(t, name="ab"[r])
    with tf.control_dependencies(None):
        late = hvd.allreduce(tf.py_function(busy, [], tf.float32), name="ba"[r])
    return early + late
float(crossed()[0])
"""
    assert cluster.run(source) == [2, 2]


@pytest.mark.parametrize("fit", ["hvdnb.fit(model, ", "model.fit("])
@pytest.mark.timing_bound
def test_a_raise_inside_a_fit_and_the_next_fit(cluster, fit):
    cluster.run(MODEL + "x = np.ones((64, 3))")
    raising = "keras.callbacks.LambdaCallback(on_train_batch_end=lambda b, logs: 1 / (b - 3 or r))"
    error = failure(cluster, f"{fit}x, x[:, 0], batch_size=4, callbacks=[{raising}])", within=10)
    assert error.ranks == [0] and "ZeroDivisionError" in str(error)
    cluster.run("model.optimizer.iterations.assign_add(r)")
    cluster.run(f"{fit}x, x[:, 0]); hvdnb.check_sync(model)")
    assert len(set(cluster.run("int(model.optimizer.iterations)"))) == 1
