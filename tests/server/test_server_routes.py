import json
import os
import re
import subprocess
import sys
import time

import psutil
import pytest
from lab_server import Server
from staging import Stage, gpu_nodes
from support import eventually

from hvdnb.client import registry
from hvdnb.jupyter.server.routes import ROUTES
from hvdnb.jupyter.server.written_line import WrittenLine
from hvdnb.protocol.endings import END_FILE

SECRET = "hunter2-hunter2"
REQUESTS = [
    ("GET", "runs"),
    ("GET", "clusters"),
    ("GET", "clusters/{}/logs/launcher"),
    ("POST", "clusters/{}/interrupt"),
    ("POST", "clusters/{}/restart"),
    ("POST", "clusters/{}/stop"),
    ("POST", "form/fields"),
    ("POST", "form/check"),
]
AUTHORIZER = """
from pathlib import Path
from jupyter_server.auth import Authorizer

class Denials(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        return not Path(f"deny-{action}-{resource}").exists()

c.ServerApp.authorizer_class = Denials
"""
LEAVES_A_BUSY_CLUSTER = f"""
import hvdnb
with hvdnb.Cluster(workers=1, framework="none", keep=True, name="night", env="TOKEN={SECRET}") as cluster:
    cluster.run("import glob, os, sys, time; kept = 7; print('token', os.environ['TOKEN'])")
    cluster.run("for f in glob.glob(%r, recursive=True): print(open(f).read())"
                % f"{{cluster._session.runner.connection.record.folder}}/**/security/*.json")
    cluster.run("while True: pass", background=True)
    import time; time.sleep(0.5)
"""


@pytest.fixture(scope="module")
def server(private_registry, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "config.py").write_text(AUTHORIZER)
    others = ("jupyterlab", "jupyter_lsp", "jupyter_server_terminals", "notebook_shim")
    # hvdnb's own extension is left to the configuration file that it installs.
    unneeded = [f"--ServerApp.jpserver_extensions={name}=False" for name in others]
    server = Server(folder, "jupyter_server", f"--config={folder / 'config.py'}", *unneeded)
    yield server
    server.close()


@pytest.fixture
def stage(server):
    stage = Stage(server)
    yield stage
    stage.clear()


def act(server, id, action):
    return server.request("POST", f"hvdnb/clusters/{id}/{action}", {})


def check(server, folder="", **values):
    return server.request("POST", "hvdnb/form/check", {"folder": folder, "values": values})


def test_every_route_needs_the_login(server, stage):
    record = stage.add("safe")
    for pattern in ROUTES:
        assert any(re.fullmatch(pattern, route) for _, route in REQUESTS), pattern
    for method, route in REQUESTS:
        for token in ("", "wrong"):
            answer = server.request(
                method, "hvdnb/" + route.format(record.folder.name), token=token
            )
            assert answer.status == 403 and "safe" not in answer.text, route
    assert record.coordinator.is_alive()


@pytest.mark.parametrize(("action", "method"), [("read", "GET"), ("execute", "POST")])
def test_every_route_asks_the_authorizer(server, stage, action, method):
    record, denial = stage.add("safe"), server.root / f"deny-{action}-hvdnb"
    routes = [route.format(record.folder.name) for used, route in REQUESTS if used == method]
    denial.touch()
    statuses = {server.request(method, f"hvdnb/{route}").status for route in routes}
    denial.unlink()
    assert statuses == {403} and record.coordinator.is_alive()


def test_a_queued_cluster_shows_its_reason_and_can_only_be_stopped(server, stage):
    stage.add("waits", job="Slurm job 7", stage="Slurm job 7 is PENDING (Priority)", is_queued=True)
    view = server.cluster("waits")
    assert (view["phase"], view["actions"]) == ("queued", ["stop"])
    assert view["detail"] == "Slurm job 7 is PENDING (Priority)"
    assert "still starting" in act(server, view["id"], "interrupt").json["message"]
    assert act(server, view["id"], "stop").status == 200
    assert server.cluster("waits")["phase"] == "ended"


def test_a_large_job_has_its_map_and_its_time_left(server, stage):
    stage.add("large", job="Slurm job 8", ends_at=time.time() + 3600, **gpu_nodes(32))
    view = server.cluster("large")
    assert (view["workers"], len(view["hosts"]), view["phase"]) == (256, 32, "silent")
    assert 3500 < view["seconds_left"] <= 3600
    assert view["hosts"][31]["gpus"][7]["ranks"] == [255]


def test_a_cluster_of_another_host_is_only_listed(server, stage):
    record = stage.add("far", host="login2", **gpu_nodes(1))
    view = server.cluster("far")
    assert (view["phase"], view["actions"]) == ("elsewhere", [])
    answers = [act(server, view["id"], action) for action in ("interrupt", "restart", "stop")]
    answers.append(server.request("GET", f"hvdnb/clusters/{view['id']}/logs/0"))
    assert all(a.status == 400 and "runs on login2" in a.json["message"] for a in answers)
    assert record.coordinator.is_alive()


def test_an_ended_cluster_keeps_its_reason_and_logs_for_a_while(server, stage):
    options = {"env": f"TOKEN={SECRET}"}
    record = stage.add("late", ended=f"{SECRET} was refused.", options=options, **gpu_nodes(1))
    (record.folder / "rank-3.log").write_text("one\n\x1b[1mtwo\x1b[0m\n10%\r100%\n")
    (record.folder / "launch.log").write_text(f"export TOKEN={SECRET}\n")
    view, logs = server.cluster("late"), f"hvdnb/clusters/{record.folder.name}/logs"
    assert (view["phase"], view["detail"]) == ("ended", "[hidden] was refused.")
    assert view["has_failed"] and not view["actions"]
    assert server.request("GET", f"{logs}/3?lines=2").json["text"] == "two\n100%"
    assert server.request("GET", f"{logs}/launcher").json["text"] == "export TOKEN=[hidden]"
    assert "has ended" in act(server, view["id"], "restart").json["message"]
    os.utime(record.folder / END_FILE, (0, time.time() - 3600))
    assert not server.cluster("late")


@pytest.mark.parametrize(
    ("owner", "shown"),
    [
        ({}, {"name": "a.ipynb", "kernel": None, "path": None}),
        ({"format": 2}, None),
        ({"process": 5}, None),
    ],
)
def test_a_cluster_of_a_foreign_kernel_is_not_restarted(server, stage, owner, shown):
    record = stage.add("foreign", **gpu_nodes(1))
    # Format 1, which every later release has to read.
    fields = {"format": 1, "process": record.coordinator, "kernel": "k", "notebook": "/x/a.ipynb"}
    fields |= {"folder": "/x", "connected": True}
    (record.folder / "owner.json").write_text(json.dumps(fields | owner))
    assert server.cluster("foreign")["owner"] == shown
    answer = act(server, record.folder.name, "restart")
    assert answer.status == 400 and "%hvd restart" in answer.json["message"]
    assert record.coordinator.is_alive()


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("clusters/nothing/logs/0", None, 404, "no cluster with the id"),
        ("clusters/..%2F..%2Fstate/stop", {}, 404, "no cluster with the id"),
        ("clusters/{}/logs/8", None, 400, "a rank from 0 to 7"),
        ("clusters/{}/logs/..%2Fcluster.json", None, 400, "There is no log"),
        ("clusters/{}/logs/0?lines=-1", None, 400, "not a count"),
        ("form/check", b"{", 400, "Invalid JSON"),
        ("form/check", [], 400, "Send a JSON object"),
        ("form/check", {"values": {}, "cluster": 3}, 400, "Send `cluster` as text"),
        ("form/fields", {"line": 3}, 400, "Send a JSON object"),
        ("form/check", {"values": {}, "folder": "../state"}, 400, "not a folder of this server"),
        ("form/check", {"values": {}, "folder": "a\0"}, 400, "not a folder of this server"),
    ],
)
def test_bad_input_is_explained(server, stage, route, body, status, words):
    route = route.format(stage.add("some", **gpu_nodes(1)).folder.name)
    answer = server.request("GET" if body is None else "POST", f"hvdnb/{route}", body)
    assert answer.status == status and words in answer.json["message"]


def test_the_form_is_checked_in_the_notebooks_folder(server):
    project = server.root / "project"
    project.mkdir()
    (project / "hvdnb.toml").write_text(f'[profiles.big]\nnodes = 4\nenv = ["TOKEN={SECRET}"]')
    (project / "hosts").write_text("a slots=2\n")
    question = {"folder": "project", "line": "%hvd start -N 2 --keep"}
    form = server.request("POST", "hvdnb/form/fields", question)
    options = {option["name"]: option for option in form.json["options"]}
    assert options["profile"]["choices"] == ["big"] and SECRET not in form.text
    assert options["partition"]["launchers"] == ["slurm"]
    assert form.json["values"] == {"nodes": "2", "keep": True}
    verdict = check(server, "project", hostfile="hosts", env=["ONLY_IN_THE_KERNEL"]).json
    assert verdict["line"] == "%hvd start --hostfile hosts --env ONLY_IN_THE_KERNEL"
    assert verdict["error"] is None
    assert "is for ssh hosts" in check(server, "project", nodes="2", hosts="a").json["error"]
    assert "There is no profile 'big'" in check(server, profile="big").json["error"]


def test_the_form_knows_which_lines_keep_the_workers(server, stage):
    id = stage.add("mine", options={"workers": 2, "idle_timeout": "1h"}).folder.name
    expected = {"--idle-timeout 60m -n2": True, "": True, "-n 2": False, "-n {n}": False}
    for rest, keeps in expected.items():
        line = f"%hvd start {rest}"
        body = {"line": line, "values": WrittenLine(line).values, "cluster": id}
        assert server.request("POST", "hvdnb/form/check", body).json["keeps_workers"] is keeps


@pytest.fixture
def night(server, monkeypatch, tmp_path):
    """A kept cluster in mid-cell, whose starter has gone."""
    monkeypatch.setenv("XDG_STATE_HOME", str(server.state))
    try:
        variables = os.environ | {"ONLY_IN_THE_STARTER": "yes"}
        command = [sys.executable, "-c", LEAVES_A_BUSY_CLUSTER]
        subprocess.run(command, cwd=tmp_path, env=variables, check=True, capture_output=True)
        yield registry.find("night")
    finally:
        for record in registry.running():
            record.stop()


def test_a_kept_cluster_is_watched_interrupted_and_restarted_without_a_kernel(
    server, night, tmp_path
):
    def rank():
        return server.cluster("night")["hosts"][0]["sockets"][0]["ranks"][0]

    id = night.folder.name
    assert eventually(lambda: rank()["load"], 10) and rank()["memory"] > 2**26
    assert server.cluster("night")["phase"] == "busy"

    key_files = list(night.folder.glob("ipython/security/*.json"))
    fields = [field for file in key_files for field in json.loads(file.read_text()).items()]
    keys = [json.dumps(value)[1:-1] for name, value in fields if "key" in name and value]
    assert len(keys) >= 3 and all(key in (night.folder / "rank-0.log").read_text() for key in keys)
    log = server.request("GET", f"hvdnb/clusters/{id}/logs/0").json["text"]
    assert "token [hidden]" in log
    told = log + server.request("GET", "hvdnb/clusters").text
    told += server.request("GET", f"hvdnb/clusters/{id}/logs/launcher").text
    told += "".join(check(server, hostfile=str(file)).json["error"] for file in key_files)
    assert not [secret for secret in [SECRET, *keys] if secret in told]

    assert act(server, id, "interrupt").status == 200
    assert eventually(lambda: server.cluster("night")["phase"] == "idle", 5)

    assert act(server, id, "restart").status == 200
    assert server.cluster("night")["phase"] == "restarting"
    assert eventually(lambda: time.sleep(0.3) or server.cluster("night")["phase"] == "idle", 120)
    again = registry.find("night")
    assert again.spec == night.spec and again.folder != night.folder
    assert psutil.Process(again.coordinator.pid).cwd() == str(tmp_path)
    assert psutil.Process(again.coordinator.pid).environ()["ONLY_IN_THE_STARTER"] == "yes"
    assert id not in server.request("GET", "hvdnb/clusters").text
