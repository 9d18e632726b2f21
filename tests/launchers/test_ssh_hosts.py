"""Two real ssh hosts, each with a docker0 of the same address."""

import re
import subprocess
import threading

import pytest
from bed_support import Notebook, assert_same_weights
from support import eventually, long
from testbed.hosts import NAMES

pytestmark = pytest.mark.system


def test_the_quickstart_faults_and_a_death(notebook, ssh, local_weights):
    (notebook.folder / "hosts").write_bytes(
        b"\xef\xbb\xbf# lab\r\nnode1 slots=1\r\n\r\nroot@node2:1"
    )
    assert_same_weights(notebook.quickstart(f"%hvd start --hostfile hosts {ssh}"), local_weights)
    assert "on eth0" in notebook.started
    notebook.assert_surroundings_arrive()
    names = ("MASTER_ADDR", "LOCAL_RANK", "NCCL_SOCKET_IFNAME")
    assert (
        notebook.on_workers(f"[os.environ[n] for n in {names}]")
        == [["10.42.0.1", "0", "=eth0"]] * 2
    )
    for typo in (
        f"-H node1,nodee2 {ssh}",
        "--partition mian",
        f"-H node1 --python /no/python {ssh}",
    ):
        assert "The running workers were kept" in notebook.run(f"%hvd start {typo}").error
    notebook.assert_faults_are_survived()
    failing = "%%hvd\nhvdnb.once(lambda: 1 / (1 - r))"
    assert "in hvdnb.once, on rank 1 at node2" in notebook.run(failing).error

    # Only the agent on its host can look into a rank that holds the GIL, or signal it.
    notebook.ok("%%hvd --background\nimport re\nif r == 1: re.match('(a+)+b', 'a' * 99)")
    assert eventually(lambda: "holds the GIL" in notebook.ok("%hvd where").text, 10)
    assert "keep their variables" in notebook.ok("%hvd interrupt").text

    report = notebook.ok("%hvd doctor").text
    assert "node2" in report and "MB/s" in report

    notebook.ok("%%hvd\nprint('said by', r)")
    log = notebook.ok("%hvd logs --rank 1").text
    assert "node2:/" in log and "said by 1" in log
    error = notebook.run("%%hvd\nif r == 1: os.kill(os.getpid(), 9)\nhvd.allreduce(t)").error
    assert "Rank 1 on node2 was killed by signal 9" in error
    assert "said by 1" in notebook.ok("%hvd logs --rank 1").text
    notebook.ok("%hvd recover")
    notebook.assert_model_is_back()


@pytest.mark.long
def test_a_late_host_is_placed_in_its_own_cpuset_and_named_when_lost(notebook, hosts, ssh):
    hosts.stop_sshd("node2")
    threading.Timer(3, hosts.start_sshd, ["node2", [1]]).start()
    try:
        started = notebook.ok(f"%hvd start -H login:1,node2:1 --strategy tf {ssh}")
        assert "Waiting for node2" in str(started.contents("comm_open", "comm_msg"))
        assert notebook.on_workers("import os; os.sched_getaffinity(0)")[1] == {1}
        total = "import tensorflow as tf; int(strategy.reduce('SUM', strategy.run(lambda: tf.ones([])), None))"
        assert notebook.on_workers(total) == [2, 2]

        # A host outside the cluster is hung up on. `read` ends with 1 then, and more at its limit.
        listening = hosts.run("login", "ss", "-Hltnp")
        ports = re.findall(r'0\.0\.0\.0:(\d+) .*"prterun"', listening)
        assert ports
        for port in ports:
            script = f"exec 3<>/dev/tcp/login/{port} || exit 9; read -t 1 -u 3"
            assert subprocess.run(hosts.command("node1", "bash", "-c", script)).returncode == 1

        threading.Timer(1, hosts.unplug, ["node2"]).start()
        lost = notebook.run("%%hvd\nwhile True: hvd.allreduce(tf.ones(1))")
        assert "Contact with node2 was lost, and with it rank 1" in lost.error
        assert lost.timed[-1][0] < 31
        assert eventually(lambda: {p.name() for p in hosts.processes("node2")} <= {"sshd"}, 10)
    finally:
        hosts.plug("node2")
        for process in hosts.processes("node2"):  # The session whose client has gone.
            process.terminate()
        hosts.start_sshd("node2")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-H node1,nowhere --connect-timeout 2s", ["nowhere did not answer", "Could not resolve"]),
        ("-H nobody@node1", ["Permission denied", "without a prompt"]),
        ("-H node1 --python /no/python", ["node1", "No such file", "--python"]),
        ("-H node1,node2 --interface ib0", ["node1 is not on ib0", "eth0 (10.42.0.1/24)"]),
        ("-H node1,10.42.0.1", ["both call themselves node1"]),
        (
            "-H node1:1,node2:2 --env CUDA_VISIBLE_DEVICES=GPU-aa",
            ["node2: 2 workers need a GPU each"],
        ),
    ],
)
def test_a_start_that_cannot_work_says_why(notebook, ssh, options, words):
    error = notebook.run(f"%hvd start --framework none {options} {ssh}").error
    assert all(word in error for word in words), error


def test_a_login_that_the_site_refuses_is_not_tried_again(notebook, tmp_path):
    refusal = "Access denied by pam_slurm_adopt: you have no active jobs on this node"
    (tmp_path / "ssh").write_text(f'#!/bin/sh\necho >>"$0.calls"; echo {refusal} >&2; exit 255\n')
    (tmp_path / "ssh").chmod(0o755)
    notebook.ok(f"path = os.environ['PATH']; os.environ['PATH'] = {str(tmp_path)!r} + ':' + path")
    error = notebook.run("%hvd start -H node1 --framework none").error
    notebook.ok("os.environ['PATH'] = path")
    assert refusal in error and (tmp_path / "ssh.calls").read_text() == "\n"


ALLREDUCE = "from mpi4py import MPI; MPI.COMM_WORLD.allreduce(1)"


@pytest.mark.parametrize("place", ["variables", "file"])
def test_a_sites_excluded_networks_hold(notebook, ssh, tmp_path, place):
    names = ["btl_tcp_if_exclude", "oob_tcp_if_exclude"]
    options = " ".join(f"--env OMPI_MCA_{name}=lo,docker0" for name in names)
    if place == "file":
        (tmp_path / ".openmpi").mkdir()
        lines = "".join(f"{name} = lo,docker0\n" for name in names)
        (tmp_path / ".openmpi/mca-params.conf").write_text(lines)
        options = f"--env HOME={tmp_path}"
    # Without UCX, which would stand in for Open MPI's own TCP.
    options += " --env OMPI_MCA_pml=ob1 --env OMPI_MCA_btl=self,tcp"
    notebook.ok(f"%hvd start -H node1:1,node2:1 --framework none {options} {ssh}")
    assert notebook.on_workers(ALLREDUCE) == [2, 2]


def test_the_notebooks_gpu_mask_stays_on_its_host(notebook, ssh):
    notebook.ok("os.environ['CUDA_VISIBLE_DEVICES'] = '-1'")
    started = notebook.run(f"%hvd start -H node1:1 --framework none {ssh}")
    notebook.ok("del os.environ['CUDA_VISIBLE_DEVICES']")
    assert not started.error
    assert notebook.on_workers("import os; os.environ.get('CUDA_VISIBLE_DEVICES')") == [None]


@pytest.mark.parametrize("options", ["--framework none", long("--strategy tf")])
def test_only_the_given_ports_are_opened(notebook, hosts, ssh, options):
    def open_ports():
        listening = "".join(hosts.run(name, "ss", "-Hltn") for name in NAMES)
        places = (line.split()[3] for line in listening.splitlines())
        return [int(p.rpartition(":")[2]) for p in places if not p.startswith("127.0.0.1:")]

    before = open_ports()
    notebook.ok(f"%hvd start -H node1:2,node2:1 --ports 21000-21019 {options} {ssh}")
    notebook.ok("%hvd restart")
    assert notebook.on_workers(ALLREDUCE) == [3] * 3
    opened = [port for port in open_ports() if port not in before]
    assert len(opened) >= 12 and set(opened) <= set(range(21000, 21020)), opened


def test_an_interrupted_start_leaves_nothing(notebook, ssh):
    assert "given up" in notebook.run(f"%hvd start -H node1,node2 {ssh}", 3).error
    notebook.assert_nothing_is_left()


def test_remote_workers_die_with_their_kernel(notebook, hosts, slurm, ssh):
    doomed = Notebook(hosts, slurm)
    try:
        folder = hosts.private / "only here"
        folder.mkdir()
        shown = doomed.ok(
            f"os.chdir({str(folder)!r})\n%hvd start -H node2:1 --framework none {ssh}"
        ).text
        assert f"node2 has no folder {folder}" in shown
        doomed.ok("%%hvd --background\nsum(range(10**14))")
        doomed.kill()
        notebook.assert_nothing_is_left(10)
    finally:
        doomed.close()
