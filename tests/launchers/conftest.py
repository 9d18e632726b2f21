import os
import shlex
import shutil
import sys

import pytest
import stand_in_pbs
from bed_support import Notebook, container_options
from sandbox import require
from support import eventually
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
def pbs_login(hosts, slurm):
    variables = stand_in_pbs.install(hosts.shared / "pbs", hosts.ssh_args)
    state = str(hosts.shared / "it's a $state")
    notebook = Notebook(hosts, slurm, XDG_STATE_HOME=state, **variables)
    notebook.jobs = lambda: stand_in_pbs.unfinished(hosts.shared / "pbs")
    yield notebook
    notebook.close()


@pytest.fixture
def pbs(pbs_login):
    yield pbs_login
    pbs_login.ok("%hvd stop")
    pbs_login.assert_nothing_is_left(5)
    assert eventually(lambda: not pbs_login.jobs(), 3)


@pytest.fixture
def launched(launcher, request, ssh):
    """A notebook, and the start line that gives it two workers on two hosts, or in two pods."""
    notebook = request.getfixturevalue("pbs" if launcher == "pbs" else "notebook")
    notebook.ok("earlier = dict(os.environ)")
    options = f"-H node1,node2 {ssh}"
    if launcher == "slurm":
        options = "-N 2"
    elif launcher == "pbs":
        options = "-N 2 --queue workq"
    elif launcher == "apptainer":
        image = request.getfixturevalue("image")
        options += f" {container_options(image)} --mount {shlex.quote(sys.prefix)}"
    elif launcher == "kubernetes":
        kubernetes = request.getfixturevalue("kubernetes")
        notebook.ok(f"os.environ.update({kubernetes.environment!r})")
        options = kubernetes.start_options
    yield notebook, f"%hvd start -n 2 {options}"
    notebook.ok("%hvd stop\nos.environ.clear(); os.environ.update(earlier)")


@pytest.fixture(scope="session")
def local_weights(login):
    weights = login.quickstart("%hvd start -n 2")
    login.ok("%hvd stop")
    return weights
