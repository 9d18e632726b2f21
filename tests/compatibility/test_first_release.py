"""What hvdnb 0.1.0 offered and stored still works. `tests/training/released` has its checkpoints."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from released_interface import interface

from hvdnb.cli.main import main
from hvdnb.client import registry
from hvdnb.config.spec import ClusterSpec
from hvdnb.jupyter import parsers
from hvdnb.jupyter.server import routes
from hvdnb.system.processes import ProcessId

RELEASE = Path(__file__).with_name("0.1.0")


def test_every_name_flag_argument_and_route_is_still_there():
    released, now = json.loads((RELEASE / "interface.json").read_text()), interface(parsers, routes)
    root = Path(__file__).parents[2]
    sources = [
        *root.glob("hvdnb/**/*.py"),
        *root.glob("tests/*/*.py"),
        *root.glob("notebooks/*.py"),
        root / "hatch_build.py",
    ]
    text = "".join(path.read_text() for path in sources)
    assert [name for name in released.pop("variables") if name not in text] == []
    assert len(released) > 50
    for name, items in released.items():
        if "." in name:  # Arguments keep their places and defaults.
            assert now[name][: len(items)] == items, name
        else:
            assert set(items) <= set(now[name]), name


def test_its_profile_means_the_same(monkeypatch):
    monkeypatch.chdir(RELEASE)
    spelled = {
        "partition": "teaching",
        "workers": 2,
        "threads": 4,
        "time": "3h",
        "idle_timeout": "30m",
        "env": ["HVDNB_DATA=/data/course"],
    }
    found, expected = (
        vars(ClusterSpec.from_options(each)) for each in ({"profile": "workshop"}, spelled)
    )
    assert found | {"profile": None} == expected | {"profile": None}


def test_its_cluster_is_listed_with_its_options_and_stopped(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (folder := tmp_path / "hvdnb/clusters/old").mkdir(parents=True)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as keeper:
        alive = {"host": socket.gethostname(), "keeper": ProcessId.of(keeper.pid)}
        (folder / "cluster.json").write_text(
            json.dumps(json.loads((RELEASE / "cluster.json").read_text()) | alive)
        )
        spec = registry.find("night").spec
        assert (spec.workers, spec.keep, spec.idle_timeout, spec.environment) == (
            2,
            True,
            1800,
            {"A": "b"},
        )
        assert main(["list"]) == 0 and "night" in capsys.readouterr().out
        assert main(["stop", "night"]) == 0 and keeper.wait(5) == -15


def test_its_tfrecords_are_read(cluster):
    read = f"sorted((int(label), round(image.numpy().mean())) for image, label in hvdnb.read_tfrecords('{RELEASE}/records', image_size=(4, 4)))"
    assert sorted(row for part in cluster.run(read) for row in part) == [
        (0, 0),
        (0, 0),
        (1, 255),
        (1, 255),
    ]


@pytest.mark.slow
def test_its_exported_script_trains(tmp_path):
    shutil.copy(RELEASE / "train.py", tmp_path)
    done = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True
    )
    one_step = 3 * sum((n / 16) ** 2 for n in range(16)) / 16
    assert f"hello 2 {one_step:.4f}" in done.stdout, done.stderr
