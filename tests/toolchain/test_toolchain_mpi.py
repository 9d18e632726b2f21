"""Finding an MPI, and running it on this machine alone."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from sandbox import separate_prefix

from hvdnb.errors import UsageError
from hvdnb.toolchain import find_mpi
from hvdnb.toolchain.horovod.proof import local_environment
from hvdnb.toolchain.mpi.guard import build_guard_library
from hvdnb.toolchain.mpi.installation import describe_mpi
from hvdnb.toolchain.mpi.mpiexec import local_command

pytestmark = pytest.mark.timeout(60)

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
RANK = """
import json, os, psutil
from mpi4py import MPI
launchers = [p for p in psutil.Process().parents() if p.name().startswith(("prte", "mpi", "hydra"))]
addresses = [
    connection.laddr.ip
    for process in (psutil.Process(), *launchers)
    for connection in process.net_connections()
    if connection.status == "LISTEN"
]
ranks = MPI.COMM_WORLD.gather(
    dict(addresses=addresses, cores=len(os.sched_getaffinity(0)))
)
if ranks:
    print(json.dumps(ranks))
"""


def check_local_run(mpi):
    build_guard_library()
    output = subprocess.check_output(
        [*local_command(mpi, 3), sys.executable, "-c", RANK], env=local_environment(mpi)
    )
    ranks = json.loads(output)
    assert len(ranks) == 3
    for rank in ranks:
        assert rank["addresses"] and set(rank["addresses"]) <= LOOPBACK
        assert rank["cores"] == len(os.sched_getaffinity(0))


def test_the_wheel_is_found_without_activating_the_environment(monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    mpi = find_mpi()
    assert (mpi.flavour, Path(mpi.mpiexec)) == ("openmpi", Path(sys.prefix, "bin/mpiexec"))
    assert Path(mpi.environment["MPI4PY_LIBMPI"]).parent.samefile(Path(sys.prefix, "lib"))


def test_open_mpi_listens_on_loopback_only(monkeypatch, tmp_path):
    monkeypatch.setenv("HVDNB_CACHE", str(tmp_path))
    check_local_run(find_mpi())


@pytest.mark.system
@pytest.mark.timeout(180)
def test_mpich_listens_on_loopback_only():
    check_local_run(find_mpi(str(separate_prefix("mpich") / "bin/mpiexec")))


def test_the_users_transport_wins(monkeypatch):
    monkeypatch.setenv("OMPI_MCA_btl", "self,tcp")
    mpi = find_mpi()
    command = [*local_command(mpi, 1), "printenv", "OMPI_MCA_btl"]
    assert subprocess.check_output(command, env=local_environment(mpi)) == b"self,tcp\n"


@pytest.mark.parametrize("path", ["/no/such/mpiexec", sys.executable])
def test_something_else_is_refused_as_mpiexec(path):
    with pytest.raises(UsageError, match="hvdnb setup --mpiexec"):
        find_mpi(path)


def test_a_current_mvapich_is_not_taken_for_mpich(tmp_path):
    for folder in ("bin", "lib"):
        (tmp_path / folder).mkdir()
    (tmp_path / "lib/libmpi.so.0").touch()
    said = {
        "mpiexec": "HYDRA build details: Version: 4.3.0",
        "mpichversion": "MVAPICH Version:  4.1",
    }
    for program, text in said.items():
        (tmp_path / "bin" / program).write_text(f"#!/bin/sh\necho '{text}'")
        (tmp_path / "bin" / program).chmod(0o755)
    found = describe_mpi(str(tmp_path / "bin/mpiexec"))
    assert (found.flavour, found.version) == ("mvapich", "4.1")
