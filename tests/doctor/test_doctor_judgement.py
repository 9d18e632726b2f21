from dataclasses import replace

import pytest

from hvdnb.tools.doctor.facts import (
    Failure,
    HostFacts,
    LauncherFacts,
    Limit,
    LinkFacts,
    PortFacts,
    SoftwareFacts,
)
from hvdnb.tools.doctor.finding import merge
from hvdnb.tools.doctor.gather.links import choose_peers
from hvdnb.tools.doctor.judge.host import judge_host
from hvdnb.tools.doctor.judge.links import judge_links
from hvdnb.tools.doctor.judge.versions import judge_versions
from hvdnb.tools.doctor.report import DoctorReport

VERSIONS = {
    "Python": "3.11.9",
    "hvdnb": "0.1.0",
    "TensorFlow": "2.22.0",
    "MPI": "Open MPI v5.0.11",
}
LAUNCHER = LauncherFacts(
    "/a/mpiexec", "openmpi", "5.0.11", "/a/libmpi.so.40.1", "/a/libmpi.so.40.1"
)
UP = PortFacts("mlx5_0:1", "InfiniBand", "ACTIVE", "LinkUp", 100)
DOWN = PortFacts("mlx5_0:2", "InfiniBand", "DOWN", "Polling", 10)
UNMANAGED = PortFacts("hfi1_0:1", "Omni-Path", "INIT", "LinkUp", 100)


def host(name="a", versions=(), **changes):
    software = SoftwareFacts(VERSIONS | dict(versions), {}, [LAUNCHER.library], False, True, 0)
    software = replace(software, **{k: changes.pop(k) for k in vars(software) if k in changes})
    unlimited = Limit(None, None)
    healthy = HostFacts(
        name, software, LAUNCHER, True, 0, None, False, [], unlimited, unlimited, []
    )
    return replace(healthy, **changes)


def complaints(findings):
    return [finding for finding in findings if finding.status != "ok"]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"has_avx": None},
        {"ports": [UP, DOWN]},
        {"ports": [replace(DOWN, fabric="Ethernet")]},
        {"gpus": 2, "tensorflow_gpus": 2, "horovod_has_nccl": True},
        {
            "versions": {"MPI": "MPICH Version: 5.0.2"},
            "launcher": replace(LAUNCHER, flavour="mpich", version="5.0.2"),
        },
    ],
)
def test_a_sound_host_gets_no_complaint(changes):
    assert complaints(judge_host(host(**changes), needs_fabric=True)) == []


UNSEEN = {"gpus": 2, "horovod_has_nccl": True}
CRASH = Failure("crash", "Python was killed by SIGSEGV.")


@pytest.mark.parametrize(
    ("changes", "check", "status", "remedy"),
    [
        ({"has_avx": False}, "cpu", "warning", "built for this CPU"),
        ({"has_avx": False, "failures": {"tensorflow": CRASH}}, "cpu", "problem", "another host"),
        ({"versions": {"TensorFlow": "2.9.1"}}, "tensorflow", "problem", ">=2.16"),
        ({"failures": {"horovod": Failure("absent", "")}}, "horovod", "warning", "hvdnb setup"),
        ({"versions": {"MPI": "MPICH Version: 5.0.2"}}, "mpi", "problem", "mpi4py's wheel"),
        ({"versions": {"MPI": "Open MPI v4.1.6"}}, "mpi", "problem", "mpi4py's wheel"),
        ({"versions": {"MPI": "Open MPI v5.1.0"}}, "mpi", "warning", "mpi4py's wheel"),
        (
            {"launcher": replace(LAUNCHER, horovod_library="/b/libmpi.so.40.2")},
            "mpi",
            "warning",
            "--mpiexec",
        ),
        ({"launcher": None, "mpi_libraries": ["/a", "/b"]}, "mpi", "problem", "--mpiexec"),
        (UNSEEN, "gpus", "problem", "driver"),
        (UNSEEN | {"tensorflow_has_cuda": False}, "gpus", "problem", "uninstalling"),
        (UNSEEN | {"tensorflow_gpus": 1}, "gpus", "warning", "CUDA_VISIBLE_DEVICES"),
        ({"failures": {"gpus": CRASH}}, "gpus", "problem", "nvidia-smi"),
        ({"gpus": 1, "tensorflow_gpus": 1}, "nccl", "warning", "NCCL_HOME"),
        ({"ports": [DOWN]}, "fabric", "problem", "cable"),
        ({"ports": [UP, UNMANAGED]}, "fabric", "warning", "opafm"),
        ({"ports": [UP], "locked_memory": Limit(65536, None)}, "fabric", "warning", "ulimit -l"),
        ({"open_files": Limit(1024, 8192)}, "open-files", "warning", "ulimit -n 8192"),
        ({"open_files": Limit(128, 128)}, "open-files", "problem", "nofile"),
    ],
)
def test_each_fault_comes_with_its_remedy(changes, check, status, remedy):
    finding, *_ = complaints(judge_host(host(**changes), needs_fabric=True))
    assert (finding.check, finding.status) == (check, status)
    assert remedy in finding.remedy


def test_a_dead_port_is_only_a_warning_on_one_host():
    assert [finding.status for finding in complaints(judge_host(host(ports=[DOWN])))] == ["warning"]


@pytest.mark.parametrize(
    ("odd_one", "versions", "status"),
    [
        ("b", {"TensorFlow": "2.21.0"}, "problem"),
        ("b", {"Python": "3.11.2"}, "warning"),
        ("notebook", {"TensorFlow": "2.21.0"}, "warning"),
        ("notebook", {"Python": "3.12.1"}, "problem"),
        ("notebook", {"hvdnb": "0.2.0"}, "problem"),
    ],
)
def test_versions_that_differ(odd_one, versions, status):
    notebook, *workers = (host(n, versions if n == odd_one else ()) for n in ["notebook", "a", "b"])
    (finding,) = judge_versions(notebook, workers)
    assert finding.status == status
    assert f"{next(iter(versions.values()))} on {odd_one}" in finding.detail


def test_one_peer_is_timed_on_each_host():
    assert choose_peers(["a", "b", "a", "b", "a", "c"]) == [1, 2, 5]
    assert choose_peers(["a"]) == []


@pytest.mark.parametrize(
    ("figures", "ports", "remedy"),
    [
        ([(2e-6, 11e9)] * 3, [UP], None),
        ([(30e-6, 1.1e9)] * 3, [], None),
        ([(30e-6, 1.1e9)] * 3, [UP], "MPI seems not to use"),
        ([(90e-6, 0.11e9)] * 3, [], "faster network"),
        ([(2e-6, 11e9)] * 2 + [(2e-6, 3e9)], [UP], "twice as fast"),
        ([(None, None)] * 3, [], "firewalls"),
    ],
)
def test_links_are_held_against_the_fabric_and_each_other(figures, ports, remedy):
    links = [LinkFacts(rank, *pair) for rank, pair in enumerate(figures, start=1)]
    *_, finding = judge_links(links, "abcd", dict.fromkeys("abcd", ports))
    assert finding.hosts == ("a", "d")
    assert remedy in finding.remedy if remedy else finding.status == "ok"


def test_equal_findings_are_shown_once_and_others_name_their_hosts():
    hosts = [host(f"n{i}", open_files=Limit(1024 if i else 8192, None)) for i in range(7)]
    findings = merge(finding for each in hosts for finding in judge_host(each))
    text = DoctorReport([each.name for each in hosts], findings, []).as_text()
    assert text.count("The CPU has AVX") == 1 and "] The CPU" not in text
    assert "[n1, n2, n3, n4 and 2 more] A process may open only 1024" in text
    assert "Remedy: Run `ulimit -n 65536`" in text
    assert "0 problems and 1 warning on" in text
