"""The journal, background cells and kept workers, in real kernels. The tests share one cluster."""

import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from support import Kernel, eventually, processes_of

from hvdnb.client import registry
from hvdnb.journal.store import Journal
from hvdnb.jupyter import kept

START = "%hvd start -n 2 --framework none --keep --env GIVEN=given-secret --mpi-args '-x PASSED=passed-secret'"
LOOP = "for n in (loop := hvdnb.progress(range(3), epochs=1)): loop.log(loss=3 - n)"
# The cell goes on until the test creates the file.
GATE = "open(f'{gate}.{r}', 'w').close()\nwhile not os.path.exists(gate): time.sleep(0.02)"


class Notebook(Kernel):
    def __init__(self, folder, name):
        variables = {"JPY_SESSION_NAME": str(folder / name), "IPYTHONDIR": str(folder / "ipython")}
        super().__init__(folder, HF_TOKEN="inherited-secret", **variables)

    def restart(self):
        self.manager.restart_kernel()
        self.client.wait_for_ready(60)
        self.ok("%load_ext hvdnb")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("past")


def kept_clusters():
    return [record for record in registry.running() if "GIVEN" in record.spec.environment]


@pytest.fixture(scope="module")
def shared_kernel(folder, private_registry):
    kernel = Notebook(folder, "first.ipynb")
    yield kernel
    kernel.close()
    for record in kept_clusters():
        record.stop()


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.ok(START)
    shared_kernel.ok("%%hvd\nimport os, time\nr = hvd.rank()")
    return shared_kernel


@pytest.fixture(scope="module")
def other(folder, private_registry):
    kernel = Notebook(folder, "other.ipynb")
    yield kernel
    kernel.close()


def last_run(folder):
    return next(Journal.of(folder).latest_first([]))


def gated(gate, before="", after="", flags=""):
    return f"%%hvd {flags}\ngate = {str(gate)!r}\n{before}\n{GATE}\n{after}"


def await_gate(gate):
    assert eventually(lambda: all(Path(f"{gate}.{r}").exists() for r in (0, 1)), 60)


def await_background(kernel):
    kernel.ok("import hvdnb; hvdnb.current()._session.runner.job.done.wait()")


def test_show_repeats_output_figures_curves_and_the_error(kernel):
    live = kernel.run(
        f"%%hvd\nprint('all'); print(r)\ndisplay({{'text/html': '<b>x</b>'}}, raw=True)\n{LOOP}\n"
        "hvd.allgather_object(r)\n1 / r"
    )
    again = kernel.ok("%hvd show")
    assert " has failed (" in again.text.splitlines()[0]
    assert sorted(again.text.splitlines()[1:4]) == ["[0] 0", "[1] 1", "all"]
    assert again.text.endswith(live.error.removeprefix("CellError: ") + "\n")
    assert again.displays[0] == {"text/html": "<b>x</b>"}
    assert "image/png" in again.displays[-1]
    id = again.text.split()[1]
    kernel.ok("%%hvd -r 1\nprint('later')")
    assert kernel.ok(f"%hvd show {id}").text == again.text
    *_, failed, later = [
        line.split()[0:1] + line.split()[5:] for line in kernel.ok("%hvd history").text.splitlines()
    ]
    assert failed[:5] == [id, "2", "failed", "loss", "1"]
    assert later[1:] == ["1", "finished", "print('later')"]


@pytest.mark.parametrize("line", ["%hvd show 9999", "%hvd show last", f"%hvd show {'9' * 400}"])
def test_a_wrong_id_gets_the_remedy(shared_kernel, line):
    assert "`%hvd history`" in shared_kernel.run(line).error


def test_no_secret_reaches_the_journal(kernel, folder):
    (record,) = kept_clusters()
    keys = record.folder / "ipython/security/ipcontroller-client.json"
    kernel.ok("%env LATER_PASSWORD=later-secret")
    live = kernel.run(
        f"%%hvd\nprint(open({str(keys)!r}).read())\n"
        "said = [os.environ[n] for n in ('GIVEN', 'PASSED', 'HF_TOKEN', 'LATER_PASSWORD')]\n"
        "print(said); display(said); raise KeyError(said, 'given-secret')"
    )
    assert live.text.count("-secret") == 4
    stored = Journal.of(folder).file(last_run(folder).id).read_text()
    assert "-secret" not in stored and json.loads(keys.read_text())["curve_serverkey"] not in stored
    assert last_run(folder).options == {
        "workers": 2,
        "framework": "none",
        "keep": True,
        "env": ["GIVEN"],
        "mpi_args": ["-x", "PASSED=[hidden]"],
    }


def test_cells_run_on_a_full_disk_and_that_is_said_once(kernel, folder):
    # Python ignores SIGXFSZ, so a write beyond this limit fails as one on a full disk does.
    kernel.ok("import resource; limits = resource.getrlimit(resource.RLIMIT_FSIZE)")
    kernel.ok("get_ipython().history_manager.db_cache_size = 10**6")  # IPython's own would fail.
    before = last_run(folder).id
    kernel.ok("resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))")
    try:
        first, second = (kernel.ok("%%hvd\nprint('ran')").text for _ in range(2))
    finally:
        kernel.ok("resource.setrlimit(resource.RLIMIT_FSIZE, limits)")
    assert "ran\n" in first and first.count("%hvd history misses them") == 1 and second == "ran\n"
    assert kernel.ok("%hvd show").text.startswith(f"Cell {before} has finished")
    kernel.ok("%%hvd\nprint('again')")
    assert kernel.ok("%hvd show").text.endswith("again\n")


@pytest.mark.parametrize("next_use", ["%%hvd\npass", "%hvd wait", "%hvd push r"])
def test_a_background_cell_does_not_overwrite_a_newer_value(kernel, next_use):
    kernel.ok("r, res, same = 0, 'old', 'old'; globals().pop('fresh', None)")
    kernel.ok("%%hvd --background -o res,same,fresh\nres = same = fresh = 'workers'")
    kernel.ok("res = 'newer'")
    await_background(kernel)
    said = kernel.ok(next_use).text
    assert kernel.value("res, same, fresh") == "newer workers workers"
    assert "`%hvd pull res`" in said and "same now has" in said and "fresh" not in said


def test_the_next_cell_is_sent_what_a_background_cell_has_pulled(kernel):
    kernel.ok("%%hvd --background --local -o size\nsize = hvd.size() if 'hvd' in dir() else 0")
    await_background(kernel)
    assert kernel.ok("%%hvd -i size\nprint('size', size)").text.count("size 2\n") == 1


def test_an_interrupt_still_stops_a_cell_on_kept_workers(kernel, folder):
    def interrupt(message):
        if message["msg_type"] == "stream":
            kernel.manager.interrupt_kernel()

    outcome = kernel.run("%%hvd -r 0\nprint('go'); time.sleep(300)", on_message=interrupt)
    assert "Stopped; the workers keep" in outcome.error
    assert (last_run(folder).status, last_run(folder).output[0].text) == ("stopped", "go")


def test_an_interrupt_is_not_lost_on_a_cell_that_ends_first(kernel, tmp_path):
    def interrupt(message):
        if message["msg_type"] == "stream":
            kernel.manager.interrupt_kernel()
            (tmp_path / "gate").touch()

    outcome = kernel.run(gated(tmp_path / "gate", "print('go')"), on_message=interrupt)
    assert "Interrupted: Stopped" in outcome.error


def test_a_cell_outlives_a_kernel_restart_and_its_notebook_finds_it(kernel, folder, tmp_path):
    gate, (record,) = tmp_path / "gate", kept_clusters()
    kernel.client.execute(gated(gate, "print('before')", f"{LOOP}\nprint(os.environ['GIVEN'])"))
    await_gate(gate)
    kernel.restart()
    assert " is still running (" in kernel.ok("%hvd show").text
    gate.touch()
    assert eventually(lambda: last_run(folder).status != "running", 60)
    shown = kernel.ok("%hvd show")
    assert " has finished (" in shown.text and shown.text.endswith("\nbefore\n[hidden]\n")
    assert "image/png" in shown.displays[-1]
    assert kernel.value("__import__('hvdnb').runs()[-1]['metrics']") == "{'loss': 1.0}"

    pointer = f"Its last cell has finished; `%hvd show {last_run(folder).id}`"
    found = kernel.ok("%hvd wait").text
    assert f"attached to {record.name}" in found and pointer in found
    assert kernel.ok("%%hvd\nprint(n)").text == "2\n"


def test_the_same_line_finds_the_workers_of_a_killed_kernel(kernel, folder, tmp_path):
    gate, clusters = tmp_path / "gate", kept_clusters()
    kernel.ok(gated(gate, "print('before')", "raise KeyError('late')", "--background"))
    kernel.kill()
    kernel.restart()
    assert "Its last cell is still running" in kernel.ok(START).text
    assert kept_clusters() == clusters
    gate.touch()
    assert "KeyError" in kernel.run("%hvd wait").error
    run = last_run(folder)
    assert (run.status, run.output[0].text) == ("failed", "before") and "'late'" in run.error


def test_an_idle_second_notebook_keeps_no_events_and_shares_the_journal(kernel, other, folder):
    (record,) = kept_clusters()
    assert "%hvd start" in other.run("%%hvd\npass").error  # It is not this notebook's.
    other.ok(f"%hvd attach {record.name}")
    kernel.ok(f"%%hvd\nprint('x' * 1000)\n{LOOP}")
    assert "x" * 1000 in other.ok("%hvd logs").text  # By now it has had the events too.
    assert other.value("__import__('hvdnb').current()._session.runner.connection.backlog") == "[]"
    before = last_run(folder).id
    other.ok("%%hvd\nprint('from the other')")
    assert kernel.ok("%hvd show").text.startswith(f"Cell {before + 1} has finished")


def test_only_its_own_notebook_finds_a_nameless_cluster(kernel, folder, monkeypatch):
    (record,) = kept_clusters()
    kernel.kill()
    kernel.restart()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("JPY_SESSION_NAME", str(folder / "third.ipynb"))
    assert kept.started_by(record.spec) is None and kept.of_this_folder() == [record]
    monkeypatch.setenv("JPY_SESSION_NAME", str(folder / "first.ipynb"))
    assert kept.started_by(record.spec) == record
    assert kept.started_by(replace(record.spec, workers=1)) is None
    assert "2 workers, ready" in kernel.ok("%hvd start").text and kept_clusters() == [record]


def test_a_detached_cell_that_loses_its_workers_says_so(kernel, folder, tmp_path):
    gate, (record,) = tmp_path / "gate", kept_clusters()
    pid = int(kernel.ok("%%hvd -r 1\nprint(os.getpid())").text)
    assert psutil.Process(pid) in processes_of(record.folder)
    kernel.ok(gated(gate, "print('before')", flags="--background"))
    kernel.ok("import hvdnb; hvdnb.current().detach()")
    await_gate(gate)
    assert eventually(lambda: last_run(folder).output, 60)  # Saved while it runs.
    assert last_run(folder).status == "running"
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: not processes_of(record.folder), 60)
    assert last_run(folder).status == "lost" and "SIGKILL" in last_run(folder).error
