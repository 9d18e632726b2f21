"""Real compiles. Each wheel is made once and then comes from the user's cache."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from sandbox import SETUP, START, Sandbox, mpich_sandbox, separate_prefix, survivors
from site_build import site_horovod

from hvdnb.toolchain import find_mpi
from hvdnb.toolchain.horovod.source import obtain_source
from hvdnb.toolchain.horovod.tools import obtain_cmake
from hvdnb.toolchain.store import report_nothing

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

INSPECT = """
import horovod.tensorflow as hvd
library = hvd.mpi_ops._basics.MPI_LIB_CTYPES
print("nccl", bool(hvd.nccl_built()), "edited", hasattr(library, "horovod_hvdnb_entered"))
print(open("/proc/self/maps").read())
"""


JOIN = """
import horovod.tensorflow as hvd
hvd.init()
print("joined", int(hvd.join()))
"""


@pytest.mark.long
def test_the_default_build_loads_each_environments_own_mpi(tmp_path):
    sandbox = Sandbox(tmp_path, share_builds=True)
    assert "Horovod is ready" in sandbox.run(SETUP, "--cpu")
    output = sandbox.run(INSPECT)
    assert "nccl False edited True" in output
    assert set(re.findall(r"/\S*/libmpi\.so", output)) == {f"{sandbox.prefix}/lib/libmpi.so"}
    version = subprocess.check_output([sandbox.prefix / "bin/horovodrun", "--version"], text=True)
    assert version.strip() == "0.28.1"

    # Where it cannot be rebuilt, an outdated build is still good for as long as it works.
    sandbox.pretend_tensorflow_upgrade()
    sandbox.make_read_only()
    assert "used as it is" in sandbox.run(SETUP)


FIRST_START = """
from support import Kernel
kernel = Kernel(".")
try:
    start = kernel.ok("%hvd start -n 1")
    print(start.contents("comm_open", "comm_msg"), start.text)
finally:
    kernel.close()
"""


@pytest.mark.long
def test_the_first_start_in_a_notebook_sets_up_with_a_progress_widget(tmp_path):
    sandbox = Sandbox(tmp_path, share_builds=True)
    shown = sandbox.run(FIRST_START, PYTHONPATH=Path(__file__).parents[1])
    assert "<progress" in shown and "Installing Horovod" in shown and "1 worker, ready" in shown
    assert sandbox.horovod_entries()


@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_offline_build_leaves_nothing_behind(tmp_path, ending):
    source = obtain_source(None, report_nothing)
    path = f"{os.path.dirname(obtain_cmake(report_nothing))}:{os.environ['PATH']}"
    sandbox = Sandbox(tmp_path)
    with sandbox.spawn(SETUP, "--cpu", "--source", source, PATH=path, PIP_NO_INDEX=1) as setup:
        assert any(line.startswith("Compiling") for line in setup.stdout)
        time.sleep(2)
        descendants = psutil.Process(setup.pid).children(recursive=True)
        setup.send_signal(ending)
        setup.communicate()
    assert len(descendants) > 3
    assert survivors(descendants, seconds=10) == []
    assert sandbox.horovod_entries() == []
    assert list(sandbox.cache.rglob("*.whl")) == []


@pytest.mark.long
def test_a_sites_horovod_is_used_as_it_is_with_its_own_mpi(tmp_path):
    site = site_horovod()
    sandbox = Sandbox(tmp_path)
    sandbox.make_read_only()
    # The site's Horovod links to the MPI of the tests' environment, not to the sandbox's wheel.
    first, second = (sandbox.run(START, PYTHONPATH=site).splitlines() for _ in range(2))
    assert first == ["Checking Horovod with a two-rank allreduce", find_mpi().mpiexec]
    assert second == first[1:]
    assert sandbox.horovod_entries() == []
    assert "edited False" in sandbox.run(INSPECT, PYTHONPATH=site)


@pytest.mark.xdist_group("launchers")  # It needs the same build, and would wait idly for it.
def test_a_sites_mpi_and_the_nccl_variant_are_built_and_kept(tmp_path):
    sandbox, mpiexec = mpich_sandbox(tmp_path), separate_prefix("mpich") / "bin/mpiexec"

    # A plain start, which does not see the wheels, finds nothing to do.
    assert sandbox.run(START) == f"{mpiexec}\n"
    output = sandbox.run(INSPECT)
    assert "libmpi.so.12" in output and "libmpi.so.40" not in output
    assert "nccl True" in output and "libcudart.so.12" in output
    assert sandbox.run(JOIN).splitlines()[-1] == "joined 0"


def test_cmake_is_fetched_into_the_cache_where_none_is_installed(tmp_path):
    sandbox = Sandbox(tmp_path)
    program = "from hvdnb.toolchain.horovod.tools import obtain_cmake; print(obtain_cmake(print))"
    cmake = sandbox.run(program, PATH="/nowhere").splitlines()[-1]
    assert cmake.startswith(str(sandbox.cache))
    assert subprocess.check_output([cmake, "--version"], text=True).startswith("cmake version 3.")
