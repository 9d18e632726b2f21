"""hvdnb's own log, and the file that `hvdnb doctor --report` makes of it."""

import json
import re

import pytest
from support import folder_of

import hvdnb
from hvdnb.cli.main import main
from hvdnb.tools.doctor.bug_report import write_bug_report
from hvdnb.tools.doctor.report import DoctorReport

SECRET, PRINTED = "s3cret-value", "what a cell printed"


def test_every_process_logs_and_the_report_holds_no_secret(monkeypatch, tmp_path):
    monkeypatch.setenv("HVDNB_LOG", "debug")
    monkeypatch.setenv("HVDNB_API_TOKEN", "t0ken-value")
    monkeypatch.setenv("HOROVOD_MIRROR", "https://me:hunter2@example.org/simple")
    for name, value in {
        "HVDNB_DATA": "s3://me:ab/hunter2@example.org/b",
        "HVDNB_SIGNED": "https://example.org/b?sig=hunter2",
        "KERAS_PASS": "open-sesame",
        "TF_CONFIG_X": '{"password": "hunter2"}',
        "TF_VAR_db": "hunter2",
        "NCCL_SOCKET_IFNAME": "^docker0,lo",
    }.items():
        monkeypatch.setenv(name, value)
    options = {"env": f"LOGIN={SECRET}", "name": "logged", "mpi_args": "-x T=in-arguments"}
    with hvdnb.Cluster(workers=2, framework="none", **options) as cluster:
        folder = folder_of(cluster)
        ticket = json.loads((folder / "ipython/security/keeper.json").read_text())
        cluster.run(f"import os; print({PRINTED!r}, os.environ['LOGIN'])")
        with pytest.raises(hvdnb.ClusterError):
            cluster.run("if hvd.rank(): os.kill(os.getpid(), 9)\nhvd.allgather_object(0)")
    log = (folder / "hvdnb.log").read_text()
    processes = set(re.findall(r"(?m)^\S+ \S+ \w+ +\S+ ([a-z]+)[ \d]*\[", log))
    assert processes == {"client", "coordinator", "controller", "agent", "sentinel", "rank"}
    assert " DEBUG " in log

    (folder / "launch.log").write_text(
        f"mpiexec -x LOGIN={SECRET}\nillegal value: in-arguments\n"
        "GET s3://me:ab/hunter2@example.org/b https://example.org/b?sig=hunter2"
    )
    write_bug_report(tmp_path / "report.txt", DoctorReport(["here"], [], []))
    report = (tmp_path / "report.txt").read_text()
    for part in (
        "ipyparallel==",
        "ended (worker died): Rank 1",
        "the worker was killed",
        "mpiexec -x",
        "NCCL_SOCKET_IFNAME=^docker0,lo",
    ):
        assert part in report
    for secret in (SECRET, PRINTED, "t0ken-value", "hunter2", ticket["key"]):
        assert secret not in report and secret not in log
    assert "open-sesame" not in report and "in-arguments" not in report


def test_the_usual_level_leaves_out_each_request(plain):
    log = (folder_of(plain) / "hvdnb.log").read_text()
    assert " INFO " in log and " DEBUG " not in log


def test_an_unknown_level_is_refused(monkeypatch):
    monkeypatch.setenv("HVDNB_LOG", "debgu")
    with pytest.raises(hvdnb.UsageError, match="Did you mean debug"):
        hvdnb.Cluster(workers=1).start()


@pytest.mark.parametrize(
    ("name", "words"), [("notes.txt", "is no report"), (".", "not a file"), ("no/x", "no folder")]
)
def test_a_report_replaces_nothing_else(tmp_path, capsys, name, words):
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["doctor", "--report", str(tmp_path / name)]) == 2
    assert words in capsys.readouterr().err and (tmp_path / "notes.txt").read_text() == "mine"
