"""Real Apptainer, with an image that has no Python: the notebook's environment is mounted."""

import shlex
import sys

import pytest
from bed_support import AWKWARD, assert_same_weights, container_options

pytestmark = pytest.mark.system


def test_the_quickstart_in_containers_on_two_hosts(notebook, image, ssh, local_weights):
    mounts = f"--mount {shlex.quote(sys.prefix)} --mount .:/data:ro"
    line = f"%hvd start -H node1,node2 -n 2 {ssh} {container_options(image)} {mounts} --env LD_LIBRARY_PATH"
    notebook.ok(f"os.environ['LD_LIBRARY_PATH'] = {AWKWARD!r}")
    weights = notebook.quickstart(line)
    notebook.ok("del os.environ['LD_LIBRARY_PATH']")
    assert_same_weights(weights, local_weights)
    notebook.assert_surroundings_arrive()
    inside = "os.path.exists('/etc/debian_version'), os.path.exists('/data/beside.py'), os.access('/data', os.W_OK)"
    assert notebook.on_workers(inside) == [(False, True, False)] * 2
    assert notebook.on_workers("os.environ['LD_LIBRARY_PATH']") == [AWKWARD] * 2
    notebook.assert_faults_are_survived()
    error = notebook.run("%%hvd\nif r == 1: os.kill(os.getpid(), 11)\nhvd.allreduce(t)").error
    assert "Rank 1 on node2 was killed by signal 11" in error


def test_a_container_that_drops_the_environment_is_refused(notebook, image):
    line = f"%hvd start -n 2 {container_options(image, '--cleanenv')} --python {shlex.quote(sys.executable)}"
    error = notebook.run(line).error
    assert all(word in error for word in ("rank 0 of 1", "mpiexec", "Open MPI", "--cleanenv")), (
        error
    )


def test_an_image_without_hvdnb_is_refused_under_slurm(notebook, image):
    error = notebook.run(f"%hvd start -N 1 -n 1 {container_options(image)}").error
    assert "node1: python3 cannot run hvdnb in" in error and "--mount" in error
