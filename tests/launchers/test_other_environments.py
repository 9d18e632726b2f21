"""Workers from another Python environment, on two ssh hosts."""

import shlex

import pytest
from bed_support import assert_same_weights
from sandbox import QUICK_COMPILER, SETUP, Sandbox, mpich_sandbox, separate_prefix

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

LIBRARY = "import sys; from mpi4py import MPI; sys.executable, MPI.Get_library_version().split()[0]"


def start(notebook, sandbox, ssh):
    line = f"%hvd start -H node1:1,node2:1 {ssh} --python {shlex.quote(sandbox.python)}"
    notebook.ok(line)
    notebook.assert_surroundings_arrive()
    notebook.assert_faults_are_survived()


@pytest.mark.long
def test_mpich(notebook, hosts, ssh):
    sandbox = mpich_sandbox(hosts.shared / "mpich")
    start(notebook, sandbox, ssh)
    assert notebook.on_workers(LIBRARY) == [(sandbox.python, "MPICH")] * 2
    error = notebook.run("%%hvd\nif r == 1: os.kill(os.getpid(), 9)\nhvd.allreduce(t)").error
    assert "Rank 1 on node2 was killed by signal 9" in error


@pytest.mark.long
def test_intel_mpi(notebook, hosts, ssh, local_weights):
    sandbox = Sandbox(hosts.shared / "intel", share_builds=True)
    mpiexec = separate_prefix("impi-rt", "impi-devel", "modified-libfabric") / "bin/mpiexec"
    assert "intelmpi" in sandbox.run(SETUP, "--cpu", "--mpiexec", mpiexec, CXX=QUICK_COMPILER)
    line = f"%hvd start -H node1:1,node2:1 {ssh} --python {shlex.quote(sandbox.python)}"
    assert "MPI_Init" in notebook.run(f"{line} --env FI_PROVIDER=absent").error
    assert_same_weights(notebook.quickstart(line), local_weights)
    assert notebook.on_workers(LIBRARY) == [(sandbox.python, "Intel(R)")] * 2
    notebook.assert_surroundings_arrive()
    notebook.assert_faults_are_survived()


@pytest.mark.long
def test_an_environment_whose_path_has_a_space_and_quotes(notebook, hosts, ssh):
    sandbox = Sandbox(hosts.shared / """it's "mine" too""", share_builds=True)
    start(notebook, sandbox, ssh)  # This also sets Horovod up there.
    assert notebook.on_workers(LIBRARY) == [(sandbox.python, "Open")] * 2
