import signal
import subprocess
import sys

import pytest
from support import Kernel, eventually, folder_of, long, processes_of

import hvdnb
from hvdnb.client import registry

pytestmark = pytest.mark.slow


@pytest.fixture
def new_kernel(tmp_path):
    kernels = []
    yield lambda: kernels.append(Kernel(tmp_path)) or kernels[-1]
    for kernel in kernels:
        kernel.close()
    for record in registry.running():
        if record.spec.keep:
            record.stop()


def command(*words):
    return subprocess.check_output([sys.executable, "-m", "hvdnb", *words], text=True)


@pytest.mark.parametrize("ending", ["kill", long("restart")])
def test_workers_and_their_children_die_with_the_kernel(plain, new_kernel, ending):
    kernel = new_kernel()
    kernel.ok("%hvd start -n 2 --framework none --name mortal")
    folder = registry.find("mortal").folder
    daemon = f"subprocess.Popen(['sh', '-c', 'sleep 300; :', '{folder}'], start_new_session=True)"
    kernel.ok(f"%%hvd\nimport subprocess; {daemon}")
    kernel.ok("%%hvd --background\nsum(range(10**14))")
    kernel.kill() if ending == "kill" else kernel.manager.restart_kernel()
    assert eventually(lambda: not processes_of(folder), 10)
    assert "mortal" not in command("list")
    assert plain.run("hvd.allgather_object(kept)") == [["kept", "kept"]] * 2


def test_kept_workers_are_found_again_also_in_mid_cell(new_kernel):
    first, second, third = new_kernel(), new_kernel(), new_kernel()
    first.ok("%hvd start -n 2 --framework none --keep --name night")
    folder = registry.find("night").folder
    first.ok("%%hvd --background\nimport time; value = 41 + hvd.rank(); time.sleep(300)")
    first.kill()
    assert "night" in command("list")
    assert "busy" in second.ok("%hvd attach night").text
    second.ok("%hvd interrupt")
    assert second.ok("%hvd pull value --all\nprint(value)").text == "[41, 42]\n"

    assert "attach night" in third.run("%hvd start -n 1 --framework none --name night").error
    third.ok("%hvd start -n 2 --framework none --keep --name night")
    second.ok("%%hvd --background\ntime.sleep(2)")
    assert "Another notebook" in third.run("%%hvd\npass").error
    second.ok("%hvd wait")
    assert third.ok("%%hvd -r 0\nprint(value)").text == "41\n"

    command("stop", "night")
    assert not processes_of(folder)
    assert "were stopped" in third.run("%%hvd\npass").error


@pytest.mark.long
def test_other_options_replace_the_workers_and_stop_ends_them(new_kernel, tmp_path):
    kernel = new_kernel()
    kernel.ok("%hvd start -n 1 --framework none --name one")
    old = registry.find("one").folder
    assert "`%hvd resize N`" in kernel.ok("%hvd start -n 1 --framework none --name two").text
    new = registry.find("two").folder
    kernel.ok("%%hvd\nfile = open('open.txt', 'w'); file.write('unflushed')")
    kernel.ok("%hvd stop")
    assert not processes_of(old) and not processes_of(new)
    assert (tmp_path / "open.txt").read_text() == "unflushed"
    assert "%hvd start" in kernel.run("%%hvd\n1").error
    assert "1 worker, ready" in kernel.ok("%hvd restart").text


def test_an_idle_timeout_spares_a_long_cell():
    with hvdnb.Cluster(workers=1, framework="none", idle_timeout="3s") as cluster:
        assert cluster.run("import time; time.sleep(5); 1") == [1]
        assert eventually(lambda: not processes_of(folder_of(cluster)), 8)
        with pytest.raises(hvdnb.ClusterError, match="--idle-timeout"):
            cluster.run("1")


def test_nothing_outlives_a_killed_coordinator():
    with hvdnb.Cluster(workers=1, framework="none") as cluster:
        cluster._session.runner.connection.record.coordinator.signal(signal.SIGKILL)
        assert eventually(lambda: not processes_of(folder_of(cluster)), 10)
        assert not cluster.running
