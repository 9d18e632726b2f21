import errno
import fcntl
import json
import os
import socket
import subprocess
import sys
import time

import pytest

import hvdnb
from hvdnb.cli.main import main
from hvdnb.client import registry
from hvdnb.system.processes import ProcessId
from hvdnb.toolchain.store import locked

# Format 1, which every later release has to read.
RECORD = {
    "format": 1,
    "name": "night",
    "started": 1798190000.0,
    "spec": {"workers": 1, "keep": True, "name": "night", "gpus": [], "env": ["A=b"]},
}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def store(text=None, **fields):
        folder = tmp_path / "hvdnb" / "clusters" / os.urandom(4).hex()
        folder.mkdir(parents=True)
        record = RECORD | {"host": socket.gethostname()} | fields
        (folder / "cluster.json").write_text(json.dumps(record) if text is None else text)
        return folder

    return store


@pytest.fixture
def process():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        yield process
        process.kill()


def test_a_live_record_is_listed_and_stopped_among_broken_ones(store, process, capsys):
    store(keeper=ProcessId.of(process.pid))
    for text in ("", "{", "[]", '{"format": 1}', '{"format": 99}'):
        store(text)
    assert main(["list"]) == 0
    assert len(lines := capsys.readouterr().out.splitlines()) == 2 and "night" in lines[1]
    assert main(["stop", "night"]) == 0
    assert process.wait(5) == -15


def test_a_reused_process_id_is_neither_listed_nor_signalled(store, process, capsys):
    store(keeper=[process.pid, ProcessId.of(1).birth])
    assert main(["list"]) == 0 and main(["stop", "night"]) == 2
    assert "No cluster of yours" in capsys.readouterr().out
    assert process.poll() is None


def test_a_cluster_of_another_host_is_not_signalled_here(store, process, capsys):
    store(keeper=ProcessId.of(process.pid), host="elsewhere")
    assert main(["stop", "night"]) == 2
    assert "Stop it there" in capsys.readouterr().err
    assert process.poll() is None


def test_a_cluster_of_another_host_ends_when_it_has_long_been_silent(store, process):
    def elsewhere(name, silent_seconds):
        folder = store(keeper=ProcessId.of(process.pid), host="elsewhere", name=name, started=1)
        if silent_seconds:
            (folder / "alive").touch()
            os.utime(folder / "alive", (time.time() - silent_seconds,) * 2)

    elsewhere("dead", 3600)
    elsewhere("long-dead", 8 * 86400)
    elsewhere("beating", 90)
    elsewhere("of-an-earlier-release", None)
    alive = {"beating", "of-an-earlier-release"}
    assert {record.name for record in registry.running()} == alive
    with registry.claim(registry.new_folder(), "dead"):
        assert {record.name for record in registry.all_records()} == {*alive, "dead"}


@pytest.mark.parametrize("number", [524, errno.ENOLCK])
def test_a_home_without_locks(store, tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with hvdnb.Cluster(workers=1, framework="none") as cluster:
        assert cluster.run("6 * 7") == [42]
        assert (registry.running()[0].folder / "alive").exists()
    with locked(tmp_path / "build", print):
        assert (tmp_path / "build.held").exists()
    assert not (tmp_path / "build.held").exists()


def test_logs_stay_for_a_week_from_the_end_and_a_rescue_for_three_days(store):
    def ended(days_ago):
        folder = store(started=time.time() - 30 * 86400, keeper=[1, "another boot"])
        (folder / "rescue").mkdir()
        (folder / "ended.txt").write_text("Rank 1 died.")
        os.utime(folder / "ended.txt", (time.time() - days_ago * 86400,) * 2)
        return folder

    folders = [ended(days_ago) for days_ago in (0, 4, 8)]
    with registry.claim(registry.new_folder(), None):
        assert [folder.exists() for folder in folders] == [True, True, False]
        assert [(folder / "rescue").exists() for folder in folders] == [True, False, False]
