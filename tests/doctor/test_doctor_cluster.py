import json
import socket
import time

import pytest
from support import assert_healthy, assert_in_time

import hvdnb
from hvdnb.cli.main import main
from hvdnb.jupyter import magics
from hvdnb.tools.doctor import examination
from hvdnb.tools.doctor.gather import sidebar
from hvdnb.tools.doctor.gather.host import local_host
from hvdnb.tools.doctor.gather.links import measure_links


@pytest.fixture(scope="module")
def here(private_registry):
    return local_host([])


@pytest.fixture
def doctor(here, monkeypatch, capsys):
    """Runs `%hvd doctor --json`. The slow look at this process's own host is taken only once."""
    monkeypatch.setattr(examination, "local_host", lambda *_: here)

    def run(cluster, flags=""):
        monkeypatch.setattr(magics, "_current", cluster)
        capsys.readouterr()
        magics.HvdMagics(None).line(f"doctor --json {flags}")
        return json.loads(capsys.readouterr().out)

    return run


def by_check(report):
    return {finding["check"]: finding for finding in report["findings"]}


def test_a_working_environment_passes(doctor, capsys):
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert "mpi4py, Horovod and the launcher agree" in text and "0 problems" in text


def test_a_missing_sidebar_is_named_and_is_no_problem(doctor, monkeypatch, tmp_path):
    monkeypatch.setattr(sidebar, "jupyter_path", lambda *parts: [tmp_path.joinpath(*parts)])
    report = doctor(None)
    missing = by_check(report)["sidebar"]
    assert missing["status"] == report["status"] == "warning" and "Node" in missing["remedy"]
    folder = tmp_path / "labextensions" / "hvdnb-sidebar"
    folder.mkdir(parents=True)
    (folder / "package.json").write_text("{}")
    assert by_check(doctor(None))["sidebar"]["status"] == "ok"


def test_a_running_cluster_is_examined_and_left_as_it_was(doctor, cluster):
    names = "sorted(name for name in globals() if name[0] != '_')"
    before = cluster.run(names)
    report = doctor(cluster)
    findings = by_check(report)
    assert report["status"] != "problem" and report["left_out"] == []
    assert report["hosts"] == findings["horovod"]["hosts"] == ["notebook", socket.gethostname()]
    assert findings["versions"]["status"] == "ok"
    figures = findings["network"]["figures"]
    assert 1e-7 < figures["seconds"] < 0.1 and 1e6 < figures["bytes_per_second"] < 1e12
    assert cluster.run(names) == before
    assert_healthy(cluster)


def test_a_second_host_with_another_keras(doctor, cluster):
    cluster.run(
        "from unittest import mock\n"
        "patch = mock.patch.multiple(keras, __version__='3.0.0'); patch.start()\n"
        "for module in 'socket', '_socket':\n"
        "    mock.patch(f'{module}.gethostname', lambda: 'other').start()",
        ranks=1,
    )
    try:
        report = doctor(cluster, "--data /absent")
    finally:
        cluster.run("mock.patch.stopall(); del mock, patch, module", ranks=1)
    findings = by_check(report)
    assert findings["versions"]["status"] == "problem"
    assert "3.0.0 on other" in findings["versions"]["detail"]
    assert findings["network"]["hosts"] == findings["data"]["hosts"] == report["hosts"][1:]


@pytest.mark.timing_bound
def test_a_rank_that_does_not_answer_costs_no_variables(cluster):
    def measure_with_a_silent_peer():
        from unittest import mock

        with mock.patch.multiple(
            "hvdnb.tools.doctor.gather.links", _PATIENCE=0.3, _answer=mock.Mock()
        ):
            return measure_links([1])

    began = time.monotonic()
    (link,), _ = cluster.run(measure_with_a_silent_peer)
    assert link.seconds is None
    assert_in_time(time.monotonic() - began, 5)
    (link,), _ = cluster.run(measure_links, [1])
    assert link.seconds > 0
    assert_healthy(cluster)


def test_a_busy_cluster_is_left_out_and_undisturbed(doctor, cluster, tmp_path):
    flag = tmp_path / "go"
    cluster.run(f"while not os.path.exists('{flag}'): time.sleep(0.02)\nr", background=True)
    try:
        report = doctor(cluster)
    finally:
        flag.touch()
    assert cluster.wait() == [0, 1]
    assert "A background cell is running" in report["left_out"][0]
    assert report["status"] != "problem"


@pytest.mark.parametrize("idle", [None, hvdnb.Cluster()])
def test_without_workers_their_checks_are_left_out(doctor, idle):
    report = doctor(idle)
    assert "need running workers" in report["left_out"][0]
    assert by_check(report)["tensorflow"]["status"] == "ok"
