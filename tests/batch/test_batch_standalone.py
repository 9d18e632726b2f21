"""Exported scripts under other launchers."""

import json
import socket
import sys
from contextlib import ExitStack

import pytest
import yaml
from batch_support import (
    DATA,
    HVDNB,
    MODEL,
    SECONDS,
    assert_trained_as_one_process,
    export,
    finished,
    started,
    write_notebook,
)
from support import long

from hvdnb.batch.standalone.placing import place_rank
from hvdnb.config.spec import ClusterSpec
from hvdnb.placement.gpus import Gpu
from hvdnb.placement.topology import Core, Topology

pytestmark = pytest.mark.slow

MPIEXEC = ["mpiexec", "--oversubscribe", "-n", "2", sys.executable]
# Open MPI 5 cannot read the `-bind-to` that horovodrun writes by default.
HOROVODRUN = ["horovodrun", "-np", "2", "--binding-args=--bind-to none", sys.executable]
MEANING = [
    "import os\nos.environ['BEFORE'] = 'start'",
    "%hvd start -n 2",
    f"{DATA}\nprint('plain cell')\nname = 'plain'\nrows = list(range(5))\n%hvd scatter rows",
    "%%hvd\nimport os\nassert 'name' not in globals() and os.environ['BEFORE'] == 'start'\n"
    "name = hvd.rank()\nrows = [(name, row) for row in rows]",
    "assert name == 'plain'\n%hvd gather rows\n%hvd pull name --all",
    "%%hvd -r 1 -i name -o only\nonly = [hvd.rank(), *name]",
    "assert only == [1, 0, 1] and rows == [(0, 0), (0, 1), (0, 2), (1, 3), (1, 4)]\n6 * 7",
]
FIT = f"""\
%%hvd -i x,y -o w
{MODEL}
hvdnb.fit(model, x, y, epochs=2, batch_size=4, shuffle=False)
w = model.get_weights()[0]"""
STRATEGY_LOOP = """\
%%hvd -i x,y -o w
import tensorflow as tf
with strategy.scope():
    kernel = tf.Variable(tf.zeros((3, 1)))
def gradient(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((x @ kernel - y) ** 2) / 8
    return tape.gradient(loss, kernel)
for start in [0, 8, 16, 24] * 2:
    mine = slice(start + hvd.rank(), start + 8, hvd.size())
    kernel.assign_sub(0.01 * strategy.reduce("SUM", strategy.run(gradient, (x[mine], y[mine])), None))
w = kernel.numpy()"""
SAVE = "np.save('w.npy', w)"
FAILURE = "%%hvd\nif hvd.rank() == 1:\n    raise KeyError('k')\n"


@pytest.mark.parametrize(
    "launcher",
    [MPIEXEC, long(HOROVODRUN), long([*HVDNB, "run"]), long([sys.executable])],
    ids=["mpiexec", "horovodrun", "hvdnb", "python"],
)  # fmt: skip
def test_a_script_keeps_the_notebooks_meaning_up_to_a_failure(tmp_path, launcher):
    cells = *MEANING, FIT, SAVE, f"{FAILURE}hvd.allreduce(1.0)", "print('too far')"
    status, log = finished(
        [*launcher, export(write_notebook(tmp_path, *cells), "script")], tmp_path
    )
    assert "cell 10: rank 1 failed" in log and "raise KeyError('k')" in log, log
    assert status and "too far" not in log and "rank 0 failed" not in log
    assert log.count("plain cell") == log.count("fit  epoch 2/2  step 4/4") == 1 and "42\n" in log
    assert_trained_as_one_process(tmp_path, epochs=2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("if hvd.rank():\n    hvd.allreduce(1.0)", "rank 0: finished\nrank 1: waiting at\n  "),
        (
            "from mpi4py import MPI\nassert hvd.rank(), 'mine'\nMPI.COMM_WORLD.Barrier()",
            "AssertionError: mine\nNot all ranks could be interrupted",
        ),
    ],
    ids=["stall", "raw MPI"],
)
def test_ranks_that_are_out_of_step_do_not_hang(tmp_path, code, words):
    notebook = write_notebook(tmp_path, "%hvd start -n 2 --restart-after 8s", f"%%hvd\n{code}")
    status, log = finished([*MPIEXEC, export(notebook, "script")], tmp_path)
    assert status and words in log and "run_cells" not in log, log


def run_tfjob(folder, *cells):
    """Does the operator's part. Returns each pod's exit status and log."""
    options = ["--strategy", "tf", "--image", "unused", "--python", sys.executable]
    manifest = export(write_notebook(folder, *cells), "tfjob", *options).read_text()
    files, job = yaml.safe_load_all(manifest)
    workers = job["spec"]["tfReplicaSpecs"]["Worker"]
    (container,) = workers["template"]["spec"]["containers"]
    for name, text in files["data"].items():
        (folder / name).write_text(text)
    mount = container["volumeMounts"][-1]["mountPath"]
    command = [word.replace(mount, str(folder)) for word in container["command"]]
    with ExitStack() as stack:
        probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(workers["replicas"])]
        cluster = {"worker": [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]}
        pods = []
        for index, probe in enumerate(probes):
            probe.close()
            task = {"type": "worker", "index": index}
            config = json.dumps({"cluster": cluster, "task": task, "environment": "cloud"})
            pods.append(stack.enter_context(started(command, folder, TF_CONFIG=config)))
        return [(pod.wait(SECONDS), pod.log.read_text()) for pod in pods]


@pytest.mark.long
def test_the_tfjobs_command_trains_when_started_twice(tmp_path):
    pods = run_tfjob(tmp_path, *MEANING, STRATEGY_LOOP, SAVE)
    assert [status for status, _ in pods] == [0, 0], "\n".join(log for _, log in pods)
    assert [log.count("plain cell") for _, log in pods] == [1, 0]
    assert_trained_as_one_process(tmp_path, epochs=2)


@pytest.mark.long
def test_a_failure_ends_all_of_a_tfjobs_pods(tmp_path):
    reduce = (
        "import tensorflow as tf\nstrategy.reduce('SUM', strategy.run(lambda: tf.ones(1)), None)"
    )
    first, second = run_tfjob(tmp_path, "%hvd start -n 2", FAILURE + reduce)
    assert first[0] and second[0] and "raise KeyError('k')" in second[1]


def machine(cpus, gpus=""):
    cores = tuple(Core(0, 0, (cpu,)) for cpu in cpus)
    return Topology(cores, tuple(Gpu(entry, 0) for entry in gpus))


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ([machine(range(4), "01")] * 2, [([0, 1], "0"), ([2, 3], "1")]),
        ([machine([0], "01"), machine([1], "01")], [([0], "0"), ([1], "1")]),
        ([machine(range(4), "0"), machine(range(4), "1")], [([0, 1], "0"), ([2, 3], "1")]),
    ],
    ids=["unbound", "bound to cores", "bound to GPUs"],
)
def test_ranks_share_out_what_their_launcher_has_left_them(seen, expected):
    machines = [("other", machine([7], "0")), *(("host", topology) for topology in seen)]
    placements = [place_rank(rank, machines, ClusterSpec()) for rank in (1, 2)]
    assert [(placement.cpus, placement.gpu) for placement in placements] == expected
    assert [placement.local_rank for placement in placements] == [0, 1]
