"""A real Slurm with two nodes, each with two CPUs and two stand-in GPUs."""

import sys
import threading
from contextlib import contextmanager

import pytest
from bed_support import Notebook, assert_same_weights
from support import eventually, long
from testbed.hosts import NODES

pytestmark = pytest.mark.system

# Stands in for Environment Modules and Lmod, which export such a function.
MODULE = (
    '() { [ "$2" != broken ] || { echo "no such module" >&2; return 1; }; export LOADED="$*"; }'
)
# As JupyterHub's spawner leaves them.
ENCLOSING = {
    "SLURM_MEM_PER_NODE": "100",
    "SLURM_MEM_PER_CPU": "50",
    "SLURM_CPU_BIND": "mask_cpu:0x8",
}


@pytest.fixture
def variables(notebook):
    added = ENCLOSING | {"BASH_FUNC_module%%": MODULE}
    notebook.ok(f"os.environ.update({added})")
    yield
    notebook.ok(f"for name in {list(added)}: del os.environ[name]")


def test_the_quickstart_through_sbatch_until_the_time_limit(
    notebook, slurm, local_weights, variables
):
    line = "%hvd start -N 2 -n 2 --partition main --time 9m --module 'gcc/12 mpi'"
    assert_same_weights(notebook.quickstart(line), local_weights)
    (job,) = slurm.jobs()
    assert f"Slurm job {job}, 8 min left" in notebook.started
    assert f"Slurm job {job} reaches its time limit in 8 min" in notebook.shown
    notebook.assert_surroundings_arrive()
    expected = "os.environ['LOADED'], os.environ['SLURM_JOB_ID'], len(os.sched_getaffinity(0))"
    assert notebook.on_workers(expected) == [("load gcc/12 mpi", job, 1)] * 2
    notebook.assert_faults_are_survived()

    expiry = threading.Thread(target=slurm.expire, args=[job])
    expiry.start()
    assert f"Slurm job {job} reached its time limit" in notebook.run("%%hvd\ntime.sleep(100)").error
    expiry.join()


@pytest.mark.long
def test_gpus_decide_the_size_and_a_cancelled_job_is_named(notebook, slurm):
    shown = notebook.ok("%hvd start -N 2 --gres gpu:1").text
    assert [line.split()[1::3] for line in shown.splitlines()[2:4]] == [[n, "0"] for n in NODES]
    assert "TensorFlow does not see the GPUs" in shown
    slurm.run("scancel", *slurm.jobs())
    assert "was cancelled" in notebook.run("%%hvd\nimport time; time.sleep(100)").error


@pytest.mark.parametrize("ending", ["interrupt", "stop"])
def test_a_queued_job_shows_its_reason_and_can_be_given_up(notebook, hosts, ending):
    def command(*words):
        state = f"XDG_STATE_HOME={notebook.variables['XDG_STATE_HOME']}"
        return hosts.run("login", "env", state, sys.executable, "-m", "hvdnb", *words)

    def give_up():
        assert eventually(lambda: "PartitionDown" in command("list"), 20)
        command("stop", "queued") if ending == "stop" else notebook.manager.interrupt_kernel()

    threading.Thread(target=give_up).start()
    outcome = notebook.run("%hvd start -N 2 --partition closed --name queued --framework none")
    assert "is PENDING (PartitionDown)" in str(outcome.contents("comm_open", "comm_msg"))
    assert ("were stopped" if ending == "stop" else "given up") in outcome.error
    notebook.assert_nothing_is_left(0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--partition nope", "sbatch: error: invalid partition specified: nope"),
        ("--gres gpu:9", "Requested node configuration is not available"),
        ("--module broken", "no such module"),
    ],
)
def test_a_rejected_or_failed_job_shows_its_own_words(notebook, hosts, variables, options, words):
    state = notebook.variables["XDG_STATE_HOME"]
    notebook.ok(f"os.environ['XDG_STATE_HOME'] = {str(hosts.shared / 'a state')!r}")
    error = notebook.run(f"%hvd start -n 1 --framework none {options}").error
    notebook.ok(f"os.environ['XDG_STATE_HOME'] = {state!r}")
    assert words in error


CPUS = "import os; len(os.sched_getaffinity(0))"
GPUS = "import os; os.environ['CUDA_VISIBLE_DEVICES']"


@contextmanager
def exported(notebook, **variables):
    notebook.ok(f"os.environ.update({variables})")
    try:
        yield
    finally:
        notebook.ok(f"for name in {list(variables)}: del os.environ[name]")


def test_the_start_line_wins_over_sbatch_variables_and_gets_the_whole_node(notebook, slurm):
    defaults = {"SBATCH_PARTITION": "closed", "SBATCH_TIMELIMIT": "33", "SBATCH_WAIT": "1"}
    with exported(notebook, **defaults, SBATCH_ARRAY_INX="0-1"):
        notebook.ok("%hvd start -N 1 --partition main --framework none")
    job = slurm.run("scontrol", "show", "job", *slurm.jobs())
    assert "Partition=main" in job and "TimeLimit=00:33:00" in job and "ArrayJobId" not in job
    assert sum(notebook.on_workers(CPUS)) == 2


def test_a_gpu_job_gets_its_memory_and_the_cpus_that_a_node_can_give(notebook, slurm):
    notebook.ok("%hvd start --gres gpu:1 --mem 1.5G --framework none")
    assert "MinMemoryNode=1.50G" in slurm.run("scontrol", "show", "job", *slurm.jobs())
    assert notebook.on_workers(CPUS) == [2]


def test_a_new_job_with_gpus_per_task_uses_them_all(notebook):
    notebook.ok("%hvd start -N 2 --per-node 2 --sbatch-args=--gpus-per-task=1 --framework none")
    assert notebook.on_workers(GPUS) == ["0,1"] * 4


@pytest.mark.parametrize(
    ("request_", "options", "masks"),
    [
        ("-N2 -n3 --gpus-per-task=1", "", ["0,1", "0,1", "0"]),
        long("-N2 --gpus=4", "-N 1", ["0,1", "0,1"]),
    ],
)
def test_an_allocations_gpus_are_all_used(notebook, hosts, slurm, request_, options, masks):
    inside = Notebook(hosts, slurm, ["salloc", *request_.split()])
    try:
        inside.ok(f"%hvd start --framework none {options}")
        assert inside.on_workers(GPUS) == masks
        inside.ok("%hvd stop")
    finally:
        inside.close()
        slurm.run("scancel", *slurm.jobs(), check=False)


def test_a_slow_prolog_is_waited_for(notebook, slurm):
    slurm.prolog_hold.touch()
    threading.Timer(5, slurm.prolog_hold.unlink).start()
    notebook.ok("%hvd start --launcher slurm -n 1 --connect-timeout 1s --framework none")
    assert not slurm.prolog_hold.exists() and notebook.on_workers("1 + 1") == [2]


@pytest.mark.long
@pytest.mark.parametrize("step", [[], ["srun", "-N1", "-n1", "--mpi=pmix"]], ids=["salloc", "srun"])
def test_inside_an_allocation(notebook, hosts, slurm, local_weights, step):
    state = str(hosts.shared / "state")
    inside = Notebook(hosts, slurm, ["salloc", "-N2", "-n2", *step], XDG_STATE_HOME=state)
    try:
        jobs = slurm.jobs()
        if step:
            inside.ok("from mpi4py import MPI")
            assert_same_weights(inside.quickstart("%hvd start -n 2"), local_weights)
        else:
            inside.ok("%hvd start")
        inside.assert_surroundings_arrive()
        inside.ok("%hvd stop")
        assert slurm.jobs() == jobs and not hosts.processes("node2")
    finally:
        inside.close()
        slurm.run("scancel", *slurm.jobs(), check=False)
