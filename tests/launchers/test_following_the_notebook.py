"""Files, packages and variables on ssh hosts, which do not see the notebook's private folder."""

import os
import shutil
import time
import zipfile

import pip
import pytest
from bed_support import AWKWARD
from sandbox import Sandbox
from support import long
from testbed.hosts import NODES

pytestmark = pytest.mark.system


@pytest.fixture
def project(notebook, hosts):
    folder = hosts.private / f"{time.monotonic_ns()} {AWKWARD}"
    for name in ("src/.git", "src/venv"):
        (folder / name).mkdir(parents=True)
    for name in ("src/.git/config", "src/venv/pyvenv.cfg", "src/old.py", "other.txt"):
        (folder / name).touch()
    (folder / "src/model.py").write_text("def size(): return 1")
    (folder / "größe.yaml").write_text("a")
    notebook.ok(f"os.chdir({str(folder)!r})")
    yield folder
    notebook.ok(f"os.chdir({str(notebook.folder)!r})")


def test_files_follow_edits_and_a_hosts_own_one_is_kept(notebook, hosts, project, ssh):
    start = f"%hvd start -H node1:2,node2:1 --framework none --sync src --sync größe.yaml {ssh}"
    assert "has no folder" not in notebook.ok(start).text
    notebook.ok("%load_ext autoreload\n%autoreload 2")
    try:
        notebook.ok("%%hvd\nimport os\nfrom src.model import size")
        look = "size(), open('größe.yaml').read(), sorted(os.listdir()), sorted({*os.listdir('src')} - {'__pycache__'})"
        top = ["größe.yaml", "src"]
        assert notebook.on_workers(look) == [(1, "a", top, ["model.py", "old.py"])] * 3

        (project / "src/model.py").write_text("def size(): return 22")
        (project / "src/old.py").unlink()
        assert notebook.on_workers(look) == [(22, "a", top, ["model.py"])] * 3
    finally:
        notebook.ok("%autoreload 0")

    notebook.ok("%%hvd\nwith open('größe.yaml', 'w') as own: own.write('own')")
    (project / "größe.yaml").write_text("b")
    said = notebook.ok(
        "%%hvd\nprint(open('größe.yaml').read(), open('größe.yaml.~1~').read())"
    ).text
    assert "b own" in said and "node2 had its own" in said
    assert sorted(os.listdir(project)) == ["größe.yaml", "other.txt", "src"]


TREE = "import glob; sorted(n for n in glob.glob('src/**/*', recursive=True) if 'pycache' not in n)"


def test_files_and_folders_trade_places_and_deletions_outlast_the_workers(notebook, project, ssh):
    start = f"%hvd start -H node1:1 --framework none --sync src {ssh}"
    thing = project / "src/thing"
    thing.touch()
    notebook.ok(f"{start}\n%hvd push os")
    thing.unlink()
    thing.mkdir()
    (thing / "a.py").touch()
    notebook.ok("%%hvd\nimport src.thing.a")

    shutil.rmtree(thing)
    thing.touch(0o700)
    assert notebook.on_workers(TREE) == [["src/model.py", "src/old.py", "src/thing"]]
    thing.chmod(0o600)
    assert notebook.on_workers("os.stat('src/thing').st_mode & 0o777") == [0o600]

    notebook.ok("%hvd stop")
    (project / "src/old.py").unlink()
    (project / "src/model.py").write_text("changed")
    notebook.ok(start)
    assert notebook.on_workers(TREE) == [["src/model.py", "src/thing"]]

    notebook.ok("os.mkdir('below'); os.chdir('below')")
    assert notebook.on_workers("import os; os.getcwd()") == [str(project / "below")]


def test_a_host_says_once_that_it_cannot_follow_to_a_folder(notebook, hosts, ssh):
    notebook.ok(f"%hvd start -H node1:1 --framework none {ssh}\n%hvd push os")
    folder = hosts.private / "unseen"
    folder.mkdir()
    notebook.ok(f"os.chdir({str(folder)!r})")
    said = [notebook.ok("%%hvd\npass").text for _ in range(2)]
    notebook.ok(f"os.chdir({str(notebook.folder)!r})")
    assert "node1 has no folder" in said[0] and said[1] == ""


def test_env_wins_over_the_start_line_from_then_on(notebook):
    notebook.ok("%env CHOICE=before\n%hvd start -n 1 --framework none --env CHOICE=option")
    read = "import os; os.environ.pop('CHOICE')"
    assert notebook.on_workers(read) == ["option"]
    for line in ("%env CHOICE=after", "%env CHOICE=after", "%hvd restart"):
        notebook.ok(line)
        assert notebook.on_workers(read) == ["after"]


def test_a_shared_folder_is_never_written(notebook, ssh):
    before = (notebook.folder / "beside.py").stat()
    notebook.ok(f"%hvd start -H node1 -n 1 --framework none --sync beside.py {ssh}")
    assert notebook.on_workers("import beside; beside.VALUE") == [7]
    assert (notebook.folder / "beside.py").stat().st_ctime_ns == before.st_ctime_ns


def test_too_much_is_refused_and_results_can_still_be_pulled(notebook, project, ssh):
    assert "there is no" in notebook.run(f"%hvd start -H node1 --sync missing {ssh}").error
    notebook.ok(f"%hvd start -H node1 -n 1 --framework none --sync src {ssh}")
    notebook.ok("%%hvd\nresult = 5")
    with open(project / "src/data", "wb") as data:
        data.truncate(2**30)
    assert "at most 10,000 files and 256 MB" in notebook.run("%%hvd\n1").error
    notebook.ok("%hvd pull result")
    assert notebook.result("result") == 5


def write_wheel(folder):
    files = {
        "tiny.py": "VALUE = 3",
        "tiny-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
        "tiny-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "tiny-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(folder / "tiny-1-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)


@pytest.mark.parametrize("is_shared", [long(True), False])
def test_pip_runs_once_for_each_environment(notebook, hosts, ssh, is_shared):
    sandbox = Sandbox((hosts.shared if is_shared else hosts.private) / f"{time.monotonic_ns()}")
    (sandbox.packages / "pip").symlink_to(os.path.dirname(pip.__file__))
    if not is_shared:  # The same path is then another folder on each node.
        copy = hosts.shared / "environment"
        hosts.run("login", "cp", "-a", sandbox.prefix, copy)
        for node in NODES:
            hosts.run(node, "mkdir", "-p", sandbox.prefix.parent)
            hosts.run(node, "cp", "-a", copy, sandbox.prefix)
    write_wheel(notebook.folder)
    notebook.ok(f"%hvd start -H node1:2,node2:1 --framework none --python {sandbox.python} {ssh}")
    said = notebook.ok('%hvd pip install --no-index -f . "tiny>=1"').text
    assert ("for 1 environment." if is_shared else "for 2 environments.") in said
    assert notebook.on_workers("import tiny; tiny.VALUE") == [3] * 3
    assert "pip has failed" in notebook.run("%hvd pip install --no-index absent").error
    assert not [*sandbox.packages.glob(".hvdnb-*")]
