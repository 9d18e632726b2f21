"""JupyterLab, with its kernel on the test bed's login node and its workers on the two others."""

import json
import os
import shlex
import sys
import tempfile

import pytest
from lab import start_lab_server
from playwright.sync_api import expect
from sandbox import require
from testbed.hosts import Hosts

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]

BREAKPOINT = """%%hvd
import socket
host = socket.gethostname()
if hvd.rank() == 1:
    breakpoint()
print(hvd.allgather_object(host))"""


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    require(os.geteuid() == 0 and os.path.exists("/usr/sbin/sshd"), "root, and sshd")
    with Hosts(tmp_path_factory.mktemp("bed")) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def lab_server(chromium, private_registry, hosts):
    spec = hosts.shared / "jupyter_data_dir/kernels/python3/kernel.json"
    spec.parent.mkdir(parents=True)
    launch = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel = {
        "argv": hosts.command("login", *launch),
        "display_name": "Login",
        "language": "python",
    }
    spec.write_text(json.dumps(kernel))
    # Unix sockets reach into the login node's network namespace.
    with tempfile.TemporaryDirectory(prefix="hvdnb-kernel-") as sockets:
        transport = ["--KernelManager.transport=ipc", f"--KernelManager.ip={sockets}/socket"]
        # Otherwise the environment's own kernel spec comes first.
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("JUPYTER_PREFER_ENV_PATH", "0")
            server = start_lab_server(hosts.shared, *transport)
        yield server
        server.close()


def test_a_breakpoint_on_a_second_host(lab, hosts):
    ssh = shlex.quote(shlex.join(hosts.ssh_args))
    start = f"%hvd start -H node1:1,node2:1 --framework none --ssh-args {ssh}"
    lab.open_notebook("a.ipynb", f"%load_ext hvdnb\n{start}")
    lab.start_cell(0)
    expect(lab.await_cell(0)).to_contain_text("2 workers, ready")

    lab.start_cell(cell := lab.add_cell(BREAKPOINT))
    lab.answer(cell, "p host", "'node2'")
    lab.answer(cell, "all host", "rank 0: 'node1'")
    lab.answer(cell, "host = 'typed'", "host = 'typed'")
    lab.answer(cell, "c", "['node1', 'typed']")
    lab.screenshot("breakpoint", lab.await_cell(cell))
    expect(lab.run("%hvd stop")).to_contain_text("The workers are stopped")
