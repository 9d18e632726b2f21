import os
import shlex
import shutil

import pytest
from bed_support import Notebook
from sandbox import require
from testbed.apptainer import apptainer_bin, build_image
from testbed.hosts import Hosts
from testbed.kubernetes import Kubernetes, has_cgroups_v1, kubernetes_bin
from testbed.slurm import Slurm

INSTALL = "tests/testbed/install.sh"


@pytest.fixture(scope="session")
def hosts(tmp_path_factory):
    require(os.geteuid() == 0 and os.path.exists("/usr/sbin/sshd"), f"root, and {INSTALL}")
    with Hosts(tmp_path_factory.mktemp("bed")) as hosts:
        yield hosts


@pytest.fixture(scope="session")
def slurm(hosts):
    require(shutil.which("sbatch"), INSTALL)
    with Slurm(hosts) as slurm:
        yield slurm


@pytest.fixture(scope="session")
def kubernetes(hosts):
    require(kubernetes_bin().is_dir() and shutil.which("containerd"), INSTALL)
    require(has_cgroups_v1(), "version 1 of cgroups")
    with Kubernetes(hosts) as kubernetes:
        yield kubernetes


@pytest.fixture(scope="session")
def image(hosts):
    require(apptainer_bin().is_dir(), INSTALL)
    return build_image(hosts.shared)


@pytest.fixture(scope="session")
def ssh(hosts):
    return f"--ssh-args {shlex.quote(shlex.join(hosts.ssh_args))}"


@pytest.fixture(scope="session")
def login(hosts, slurm):
    notebook = Notebook(hosts, slurm)
    yield notebook
    notebook.close()


@pytest.fixture
def notebook(login):
    """A kernel on the login node, whose records the other hosts cannot see."""
    yield login
    login.ok("%hvd stop")
    login.assert_nothing_is_left()


@pytest.fixture(scope="session")
def local_weights(login):
    weights = login.quickstart("%hvd start -n 2")
    login.ok("%hvd stop")
    return weights
