"""Deaths and resizes of workers without a framework."""

import os
import stat
from contextlib import suppress

import numpy as np
import psutil
import pytest
from support import Kernel, eventually, folder_of, long, processes_of

import hvdnb
from hvdnb import CellError, ClusterError, UsageError

pytestmark = pytest.mark.slow

STATE = """
import ctypes, dataclasses, functools, os, sys, xml.dom.minidom, numpy as np
sys.path.insert(0, folder)
import beside
r, factor, x = hvd.rank(), 3, np.arange(10**6)
twin, own, inner = x.copy(), np.random.rand(1000), [1]
outer, lines = {"inner": inner}, (line for line in "abc")
mapped = np.load(f"{folder}/rows.npy", mmap_mode="r")[2::3]
def scaled(): return factor * (r + 1)
@dataclasses.dataclass
class Point:
    x: int
    def shifted(self): return self.x + factor
point = Point(4)
from os import environ
from random import randint
from numpy.random import rand
@functools.cache
def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
results = []
"""


@pytest.fixture
def workers():
    with hvdnb.Cluster(workers=2, framework="none") as cluster:
        yield cluster


def die(cluster, source, words="SIGKILL"):
    with pytest.raises(ClusterError, match=f"(?s){words}.*%hvd recover"):
        cluster.run(f"{source}\nhvd.allgather_object(0)")


def row_of(name, table):
    return [line for line in table.splitlines() if name in line.split("  ")[0].split(", ")]


@pytest.mark.parametrize(
    ("dead", "death", "words"),
    [(0, "os.kill(os.getpid(), 9)", "SIGKILL"), long(1, "ctypes.string_at(0)", "SIGSEGV")],
)
def test_what_comes_back_after_a_death_and_what_does_not(
    workers, dead, death, words, tmp_path, capsys
):
    (tmp_path / "beside.py").write_text("VALUE = 7")
    np.save(tmp_path / "rows.npy", np.arange(10))
    rows, changed = np.arange(10), np.arange(10)
    workers.push(folder=str(tmp_path))
    workers.scatter(rows=rows, changed=changed)
    workers.run(STATE)
    changed[:] = 0
    survivors_own, old = workers.pull("own", 1 - dead), folder_of(workers)
    die(workers, f"late = r\nif r == {dead}: results.append(1); {death}", words)

    for path in (old / "rescue", *(old / "rescue").iterdir()):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
    assert sum(path.stat().st_size for path in (old / "rescue").iterdir()) < 9e6  # x is there once.
    workers.recover()
    table = capsys.readouterr().out
    assert not (old / "rescue").exists() and not processes_of(old)

    found = workers.run("""
factor, x[0] = 5, 9
(r, scaled(), point.shifted(), isinstance(point, Point), outer["inner"] is inner, int(twin[0]),
 beside.VALUE, xml.dom.minidom.__name__, mapped.tolist(), mapped.flags.writeable, rows.tolist())
""")
    same = (9, True, True, 0, 7, "xml.dom.minidom", [2, 5, 8], False)
    assert found == [(0, 5, *same, [0, 1, 2, 3, 4]), (1, 10, *same, [5, 6, 7, 8, 9])]
    imported = (
        "import random; environ is os.environ, randint is random.randint, rand is np.random.rand"
    )
    assert (
        workers.run(f"{imported}, fibonacci(50), mapped.mode")
        == [(True, True, True, 12586269025, "r")] * 2
    )
    assert f"results. Any change that only rank {dead} made" in table
    assert np.array_equal(workers.pull("own", 1 - dead), survivors_own)
    for name, why in [
        ("own", "no other rank held that value"),
        ("late", "the last cell may have set or changed it"),
        ("changed", "has changed since the notebook sent it"),
        ("lines", "cannot be pickled"),
    ]:
        assert any("LOST" in row and why in row for row in row_of(name, table))
        with pytest.raises(CellError, match=f"(?s)NameError.*{name} was lost.*{why}"):
            workers.run(name, ranks=dead)
    with pytest.raises(UsageError, match="own was lost"):
        workers.pull("own", dead)
    with pytest.raises(CellError, match="in scaled\n    def scaled"):
        workers.run("factor = None; scaled()")
    with pytest.raises(UsageError, match="No worker has died"):
        workers.recover()


def test_a_value_that_one_rank_changed_in_place_is_not_taken_from_another(workers):
    workers.run("import os, numpy as np\nx, y, z = np.zeros(99), np.zeros(99), np.zeros(99)")
    workers.run("view = y[:5]\ndef bump(): z[3] += hvd.rank()")
    workers.run("x[7] = 1", ranks=1)
    workers.run("view += hvd.rank()")
    workers.run("bump()")
    workers.run("import types\nu, v = {}, {}\nconfig, rows = types.SimpleNamespace(u=u), [(v,)]")
    workers.run("config.u[1] = hvd.rank(); rows[0][0][1] = hvd.rank()")
    os.kill(workers.run("os.getpid()")[1], 9)  # Between cells.
    workers.recover()
    assert workers.run("[name in globals() for name in 'uvxyz']") == [[True] * 5, [False] * 5]
    # What is left of them is a part, and not something that only rank 0 was meant to have.
    assert workers.resize(1).run("'v' in globals(), v_by_rank") == [(False, [{1: 0}, None])]


def test_a_resize_after_a_death_has_the_notebook_fill_the_gaps(workers, capsys):
    rows, changed = np.arange(6), np.arange(6)
    workers.scatter(rows=rows, changed=changed)
    workers.run("import os, xml.dom.minidom")
    changed[5] = 0
    die(workers, "if hvd.rank(): os._exit(3)", "exited with status 3")
    assert workers.resize(1).run("rows.tolist(), changed_by_rank[1]") == [(list(range(6)), None)]
    assert "LOST: changed of rank 1" in capsys.readouterr().out
    assert workers.resize(2).run("xml.dom.minidom.__name__") == ["xml.dom.minidom"] * 2
    assert "With one worker, hvdnb cannot tell" in capsys.readouterr().out


def test_a_forked_child_ends_with_its_cell(plain):
    fork = "if not (child := os.fork()): {}\nchild and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])"
    for ending, status in ("sys.exit(3)", 3), ("pass", 0), ("1 / 0", 1):
        assert plain.run(fork.format(ending)) == [status] * 2


@pytest.mark.long
def test_mpis_own_abort_is_a_death(workers):
    workers.run("from mpi4py import MPI\nown = [hvd.rank()] * 99")
    die(workers, "if hvd.rank(): MPI.COMM_WORLD.Abort(3)", "MPI has failed in rank 1")
    assert workers.recover().run("'own' in globals()") == [True, False]


def test_a_killed_launcher_costs_nothing_and_leaves_no_files(workers):
    workers.run("own = [hvd.rank()] * 99")
    mapped = {
        each.path
        for each in psutil.Process(workers.run("__import__('os').getpid()")[0]).memory_maps()
    }
    segments = [path for path in mapped if "_segment." in path or "/ompi." in path]
    (launcher,) = [p for p in processes_of(folder_of(workers)) if p.name() == "prterun"]
    launcher.kill()
    assert eventually(lambda: not workers.running, 30)
    assert workers.recover().run("own[5]") == [0, 1]
    assert segments and not any(map(os.path.exists, segments))


def test_mpis_files_of_a_killed_coordinator_go_at_the_next_start(workers):
    worker = psutil.Process(workers.run("__import__('os').getpid()")[0])
    files = [m.path for m in worker.memory_maps() if "_segment." in m.path or "/ompi." in m.path]
    old = folder_of(workers)
    workers._record.coordinator.signal(9)
    assert eventually(lambda: not processes_of(old), 10)
    workers.restart()
    assert files and not any(map(os.path.exists, files))


def test_a_resize_shares_scattered_data_out_again(workers, capsys):
    workers.scatter(rows=np.arange(7), words=list("abcdefg"))
    workers.run("rows = rows * 2; same = {'a': 1}; part = hvd.rank() * 10\nif not part: first = 1")
    found = workers.resize(3).run("rows.tolist(), words, same, 'first' in globals()")
    assert [each[:2] for each in found] == [
        ([0, 2, 4], list("abc")),
        ([6, 8], list("de")),
        ([10, 12], list("fg")),
    ]
    assert [each[2:] for each in found] == [({"a": 1}, rank == 0) for rank in range(3)]
    assert "shared out again" in row_of("rows", capsys.readouterr().out)[0]
    assert workers.pull("part_by_rank") == [0, 10]
    with pytest.raises(CellError, match="rank 0 has them in part_by_rank"):
        workers.run("part")
    assert workers.resize(1).pull("rows").tolist() == list(range(0, 14, 2))
    with pytest.raises(UsageError, match="0"):
        workers.resize(0)


def test_past_the_limit_a_resize_is_refused_and_a_rescue_keeps_the_rest(capsys):
    with hvdnb.Cluster(workers=2, framework="none", env=["HVDNB_RESCUE_LIMIT=1MB"]) as cluster:
        cluster.run("import os; large, small = bytes(2 * 10**6), 'kept'")
        with pytest.raises(UsageError, match=r"large could not be saved.*are unchanged"):
            cluster.resize(1)
        die(cluster, "if hvd.rank(): os._exit(3)", "exited with status 3")
        assert cluster.recover().run("small, 'large' in globals()") == [("kept", False)] * 2
        assert "past the limit" in row_of("large", capsys.readouterr().out)[0]
        die(cluster, "if hvd.rank(): os._exit(3)", "exited with status 3")
        folder = folder_of(cluster)
    assert not (folder / "rescue").exists()


def test_a_resize_does_not_overwrite_variables_that_are_still_saved(capsys):
    with hvdnb.Cluster(workers=2, framework="none") as cluster:
        cluster.run("import os; precious = 42")
        die(cluster, "if hvd.rank(): os._exit(3)", "exited with status 3")
        cluster.restart().run("newer = 1")
        with pytest.raises(UsageError, match="would overwrite them"):
            cluster.resize(1)
        assert cluster.recover().resize(3).run("precious, newer") == [(42, 1)] * 3

        for _ in range(2):
            die(cluster, "import os\nif hvd.rank(): os._exit(3)", "exited with status 3")
            cluster.restart()
        assert capsys.readouterr().err.count("replace earlier saved ones") == 1


def test_the_magics_also_after_another_start_line_and_a_new_kernel(tmp_path):
    kernel = Kernel(tmp_path)
    try:
        kernel.ok("%hvd start -n 2 --framework none")
        kernel.ok("%%hvd\nimport os; a, b = 'old', 'old'")
        said = kernel.ok("%hvd start -n 1 --framework none").text
        assert said.index("%hvd resize N") < said.index("rank") < said.index("These workers are")
        kernel.ok("%%hvd\nb = 'new'")
        assert "Run %hvd recover first" in kernel.run("%hvd start -n 3 --framework none").error
        assert "left as the new workers" in row_of("b", kernel.ok("%hvd recover").text)[0]
        assert "back" in kernel.ok("%hvd resize 2").text
        death = "%%hvd\nif hvd.rank(): os.kill(os.getpid(), 9)\nhvd.allgather_object(0)"
        assert "%hvd recover" in kernel.run(death).error
        kernel.close()
        kernel = Kernel(tmp_path)
        kernel.ok("%hvd recover")
        assert kernel.ok("%%hvd\nprint(a, b, hvd.size())").text == "old new 2\n"
    finally:
        with suppress(Exception):
            kernel.ok("%hvd stop")
        kernel.close()
