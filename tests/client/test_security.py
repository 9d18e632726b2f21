import json
import os
import stat
import subprocess
from contextlib import suppress

import pytest
import zmq
from jupyter_client.session import Session
from support import assert_healthy, folder_of, listening, processes_of

import hvdnb
from hvdnb.client.link import connection_file
from hvdnb.protocol.requests import REQUEST


def connection_info(cluster):
    return json.loads(connection_file(folder_of(cluster)).read_text())


def test_only_loopback_is_listened_on(cluster):
    addresses = {address for _, address, _ in listening(cluster)}
    assert addresses and addresses <= {"127.0.0.1", "::1"}


def test_a_cells_own_server_listens_where_it_asks_to(cluster):
    source = "import socket\nwith socket.socket() as s: s.bind(('', 0)); address = s.getsockname()[0]\naddress"
    assert cluster.run(source) == ["0.0.0.0"] * 2


def test_files_are_the_owners_alone(cluster):
    folder = folder_of(cluster)
    for path in [folder, folder / "cluster.json", *folder.glob("ipython/security/*.json")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


@pytest.mark.system
def test_another_user_reads_neither_keys_nor_output(cluster):
    assert os.geteuid() == 0, "acting as another user needs root"
    folder = folder_of(cluster)
    worker = cluster.run("os.getpid()")[0]
    for parent in folder.parents[:3]:
        parent.chmod(0o755)  # As in a home folder that others may enter.
    for path in (connection_file(folder), folder / "rank-0.log", f"/proc/{worker}/environ"):
        done = subprocess.run(["cat", path], user=65534, capture_output=True, cwd="/")
        assert b"Permission denied" in done.stderr


@pytest.mark.system
@pytest.mark.parametrize(("user", "hangs_up"), [(0, False), (65534, True)])
def test_the_launcher_hangs_up_on_another_user(cluster, user, hangs_up):
    ports = [(ip, port) for name, ip, port in listening(cluster) if name == "prterun"]
    assert ports
    for ip, port in ports:
        # `read` ends with 1 at the end of the stream, and with more at its time limit.
        script = f"exec 3<>/dev/tcp/{ip}/{port} && read -t 1 -u 3"
        done = subprocess.run(["bash", "-c", script], user=user, cwd="/")
        assert (done.returncode == 1) == hangs_up
    assert_healthy(cluster)


def test_the_key_is_in_no_command_line_or_log(cluster):
    key, folder = connection_info(cluster)["curve_serverkey"], folder_of(cluster)
    texts = [" ".join(process.cmdline()) for process in processes_of(folder)]
    texts += [path.read_text(errors="replace") for path in folder.glob("*") if path.is_file()]
    assert len(key) == 40 and not any(key in text for text in texts)


def test_a_dry_run_starts_nothing_and_hides_given_values(capsys):
    cluster = hvdnb.Cluster(workers=2, env="TOKEN=hunter2", dry_run=True).start()
    out = capsys.readouterr().out
    assert "mpiexec" in out and "TOKEN" in out and "hunter2" not in out
    assert not cluster.running and not os.path.exists(out.split()[-1])


@pytest.mark.parametrize("key", ["none", "wrong", "right"])
def test_only_a_client_with_the_key_is_heard_or_hears(cluster, key):
    info, context = connection_info(cluster), zmq.Context()

    def connect(kind, port):
        socket = context.socket(kind)
        if key != "none":
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            right = info["curve_serverkey"].encode()
            socket.curve_serverkey = right if key == "right" else zmq.curve_keypair()[0]
        socket.connect(f"tcp://127.0.0.1:{info[port]}")
        return socket

    try:
        listener, requests = connect(zmq.SUB, "iopub"), connect(zmq.DEALER, "mux")
        listener.subscribe(b"")
        engine = cluster._session.runner.connection._engines[0].encode()
        requests.sndtimeo = 500
        with suppress(zmq.Again):  # The controller may have hung up already.
            content = {"operation": "where", "arguments": {}}
            Session(key=b"").send(requests, REQUEST, content, ident=engine)
        cluster.run("time.sleep(0.5); print('private')")
        wait = 10_000 if key == "right" else 500
        assert bool(requests.poll(wait)) == bool(listener.poll(wait)) == (key == "right")
    finally:
        context.destroy(linger=0)
