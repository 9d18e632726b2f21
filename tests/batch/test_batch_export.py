"""What `hvdnb export` writes and refuses. No worker is started."""

import json
import os
import shlex
import subprocess
import sys

import pytest
import yaml
from batch_support import export, write_notebook
from nbformat import v4

from hvdnb.batch.script import read_script
from hvdnb.cli.main import main
from hvdnb.config.arguments import start_options
from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import UsageError

START = "%load_ext hvdnb\n%hvd start -n 2"
AWKWARD = """it's "a" $HOME $(id); `x`, 100% {y} #z?"""


def parts(text):
    return [(step.cell, step.magic, step.code) for step in read_script(text, "job.py")]


def start_spec(text):
    start = next(step for step in read_script(text, "job.py") if step.command == "start")
    return ClusterSpec.from_options(start_options(start.arguments))


def documents(file):
    return list(yaml.safe_load_all(file.read_text()))


def refusal(capsys, notebook, *options):
    assert main(["export", str(notebook), *options]) == 2
    shown = capsys.readouterr()
    assert not shown.out
    return shown.err


def test_the_cells_keep_their_order_place_and_text(tmp_path, capsys):
    text = 'text = """\n# %% [9] %%hvd\n%hvd stop\n  kept  \n"""'
    notebook = write_notebook(
        tmp_path,
        v4.new_markdown_cell("Title\n%%hvd is the magic"),
        f"%matplotlib inline\nimport os\n{START}\n%hvd status",
        f"%%time\n{text}\n%hvd scatter text  # why\nb = 2",
        "\n%%hvd -r 1 -i b -o c --background\n%%time\nc = b",
        "%hvd wait\n%hvd auto on",
        "# %%hvd\nd = 'é'",
        v4.new_code_cell("!skipped", metadata={"tags": ["skip-execution"]}),
        "%hvd auto off\n%hvd start\n%hvd gather d\n%hvd stop",
        "print(d)",
    )
    assert main(["export", str(notebook)]) == 0
    shown = capsys.readouterr()
    assert parts(shown.out) == [
        (1, "", "# Title\n## %%hvd is the magic"),
        (2, "", "import os"),
        (2, "%hvd start --workers 2", ""),
        (3, "", text),
        (3, "%hvd scatter text  # why", ""),
        (3, "", "b = 2"),
        (4, "%%hvd -r 1 -i b -o c --background", "c = b"),
        (6, "%%hvd", "## %%hvd\nd = 'é'"),
        (8, "%hvd gather d", ""),
        (9, "", "print(d)"),
    ]
    assert "cell 4: --background cells run in the foreground" in shown.err


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("!ls data", "`!ls data` needs IPython. Use subprocess.run"),
        ("%%hvd\nfiles = !ls", "`!ls` needs IPython"),
        ("%cd data", "Use os.chdir"),
        ("%%bash\nls", "`%%bash` needs IPython"),
        ("for n in (1, 2):\n    %hvd push n", "inside a block"),
        ("%%hvd\n%hvd push n", "inside %%hvd"),
        ("%%hvd\nawait job()", "'await' outside function"),
        ("from __future__ import annotations", "__future__"),
        ("def broken(:", "not valid in a script"),
        ("%hvd start -n 4", "one set of workers, which cell 1 starts"),
        ("%hvd stop\n%hvd start -n 2", "one set of workers"),
        ("%hvd stop\n%hvd push x", "No workers are running there"),
        ("hvdnb.current().run('1')", "no hvdnb.current()"),
        ("%hvd restart", "no use for `%hvd restart`"),
        ("%hvd attach kept", "no use for `%hvd attach`"),
        ("%hvd psuh x", "Did you mean push?"),
        ("%hvd push x[0]", "not a variable's name"),
        ("%%hvd -r {rank}\n1", "takes a value from a variable"),
        ("%%hvd -r 2\n1", "no rank 2 among 2"),
        ("%%hvd --scale 1,2\n1", "--scale"),
        (v4.new_code_cell("1 / 0", metadata={"tags": ["raises-exception"]}), "raises-exception"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_cell(tmp_path, capsys, cell, words):
    notebook = write_notebook(tmp_path, START, v4.new_markdown_cell("Text"), cell)
    error = refusal(capsys, notebook)
    assert "cell 3: " in error and words in error


def test_a_failed_export_names_every_cell_and_harms_no_file(tmp_path, capsys):
    earlier = tmp_path / "job.py"
    earlier.write_text("earlier")
    notebook = write_notebook(tmp_path, START, "!a", "fine = 1", "!b")
    error = refusal(capsys, notebook, "-o", str(earlier))
    assert "cell 2:" in error and "cell 4:" in error and "cell 3" not in error
    write_notebook(tmp_path, START)
    assert "Choose another name" in refusal(capsys, notebook, "-o", str(notebook))
    assert "cannot be written" in refusal(capsys, notebook, "-o", str(tmp_path / "no" / "job.py"))
    assert earlier.read_text() == "earlier" and sorted(tmp_path.iterdir()) == [notebook, earlier]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is not a notebook"),
        ("print(1)", "is not a notebook"),
        ("[]", "is not a notebook"),
        ('{"nbformat": 4, "metadata": {}, "cells": [{"cell_type": "code"}]}', "is not a notebook"),
        (json.dumps(v4.new_notebook()), "starts no workers"),
    ],
)
def test_other_files_are_refused(tmp_path, capsys, content, words):
    (tmp_path / "a.ipynb").write_text(content)
    assert words in refusal(capsys, tmp_path / "a.ipynb")


def test_a_notebook_saved_on_windows_gives_the_same_script(tmp_path):
    cells = [START, "%%hvd -o a\na = '''1\n2'''"]
    expected = export(write_notebook(tmp_path, *cells), "script").read_text()
    notebook = write_notebook(tmp_path, *(cell.replace("\n", "\r\n") for cell in cells))
    notebook.write_text(notebook.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert export(notebook, "script").read_text() == expected


@pytest.mark.parametrize(
    ("addition", "words"),
    [
        ("# %% %hvdd push x", "cannot be read"),
        ("# %% [3] %hvd restart", "cell 3: A job has no use"),
        ("# %% %hvd auto on", "Mark each part"),
    ],
)
def test_an_edited_script_is_checked(tmp_path, addition, words):
    script = export(write_notebook(tmp_path, START), "script").read_text()
    with pytest.raises(UsageError, match=words):
        parts(f"{script}\n{addition}\n")
    with pytest.raises(UsageError, match="line 1: this is in no part"):
        parts(f"import os\n{script}")


def test_the_start_line_holds_the_profile_and_options_but_no_inherited_value(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret-1")
    monkeypatch.setenv("KEY", "secret-2")
    profile = '[profiles.p]\nthreads = 3\nenv = ["KEY"]\nfusion-threshold = "8MB"\n'
    (tmp_path / "hvdnb.toml").write_text(profile)
    (tmp_path / "hosts").write_text("a slots=2\nb slots=2\n")
    line = "%hvd start --profile p --hostfile hosts --env TOKEN --keep --ssh-args '-p 22' -n 2"
    options = ["-n", "3", "--gpus", "none", "--env", f"A={AWKWARD}", "--restart-after", "100s"]
    script = export(write_notebook(tmp_path, line), "script", *options).read_text()
    assert "secret" not in script
    assert start_spec(script) == ClusterSpec.from_options(
        {"workers": 3, "threads": 3, "gpus": "none", "hosts": "a:2,b:2", "ssh_args": "-p 22"},
        {"env": ["TOKEN", "KEY", f"A={AWKWARD}"], "fusion_threshold": "8MB", "restart_after": 100},
    )


def test_the_sbatch_file_asks_for_the_resources_and_passes_text_as_text(tmp_path, monkeypatch):
    folder = tmp_path / AWKWARD
    folder.mkdir()
    line = "%hvd start -N 2 --gres gpu:4 --time 2h --threads 6 --module cuda --sbatch-args=--mem=9G"
    code = f"%%hvd\ncheckpoint = '''{AWKWARD}\nEND_OF_SCRIPT\n#SBATCH --nodes=9\n'''"
    # In place of the interpreter, so that the file's own shell shows what it would be given.
    echo = tmp_path / "a python"
    echo.write_text('#!/bin/sh\necho "$PWD"; echo "$@"; cat\n')
    echo.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(echo))
    notebook = write_notebook(folder, line, code, name="My Net.ipynb")
    file = export(notebook, "sbatch", "--max-restarts", "2")
    head = file.read_text().partition("\ncd ")[0]
    assert head.split("\n#SBATCH ")[1:] == [
        *("--job-name=my-net", "--nodes=2", "--ntasks-per-node=4", "--cpus-per-task=6"),
        *("--time=120", "--gres=gpu:4", "--hint=nomultithread", "--signal=B:TERM@120", "--mem=9G"),
    ]
    monkeypatch.setenv("BASH_FUNC_module%%", '() { echo "$@"; }')
    loaded, place, command, script = subprocess.check_output(["bash", file], text=True).split(
        "\n", 3
    )
    assert loaded == "load cuda"
    assert (place, command) == (str(folder), "-P -m hvdnb run --max-restarts 2 /dev/stdin")
    assert parts(script) == [
        (1, "%hvd start --threads 6 --module cuda", ""),
        (2, *code.split("\n", 1)),
    ]
    assert "--signal" not in export(notebook, "sbatch", "--time", "5").read_text()


def test_another_launchers_options_give_the_size_and_a_note(tmp_path, capsys):
    notebook = write_notebook(tmp_path, "%hvd start -H a:2,b:3")
    assert "#SBATCH --ntasks=5\n" in export(notebook, "sbatch").read_text()
    assert "left out of the start line: --hosts" in capsys.readouterr().err


def test_a_variable_that_would_win_over_the_file_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SBATCH_PARTITION", "cpu")
    monkeypatch.setenv("SBATCH_ACCOUNT", "lab")
    line = "%hvd start --partition gpu --gres gpu:2 --ports 40000-40100"
    text = export(write_notebook(tmp_path, line), "sbatch").read_text()
    assert "#SBATCH --cpus-per-gpu=4\n" in text and "start --ports 40000-40100" in text
    said = capsys.readouterr().err
    assert "SBATCH_PARTITION=cpu is set" in said and "SBATCH_ACCOUNT" not in said


def test_an_mpijob_is_refused_for_root(tmp_path, capsys):
    (tmp_path / "pod.yaml").write_text("spec: {securityContext: {runAsUser: 0}}")
    notebook = write_notebook(tmp_path, "%hvd start --image a --pod-template pod.yaml")
    assert "Take runAsUser: 0 out" in refusal(capsys, notebook, "--to", "mpijob")


def test_a_tfjob_ends_its_other_pods(tmp_path):
    notebook = write_notebook(tmp_path, "%hvd start -n 2 --image a --strategy tf")
    _, job = documents(export(notebook, "tfjob"))
    assert job["spec"]["runPolicy"] == {"cleanPodPolicy": "Running"}


def test_each_job_has_a_key_of_its_own_and_its_pods_sizes(tmp_path):
    notebook = write_notebook(tmp_path, "%hvd start -n 6 --image a --pod-gpus 4 --ports 4000-4100")
    (_, key, _, job), (_, other_key, *_) = (documents(export(notebook, "job")) for _ in range(2))
    assert key["stringData"] != other_key["stringData"] and job["spec"]["completions"] == 2
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert container["env"][0] == {
        "name": "HVDNB_PODS",
        "value": '{"job": "job", "sizes": [4, 2], "port": 4000, "format": 1}',
    }


def test_an_mpijob_has_the_options_as_resources(tmp_path):
    line = "%hvd start -n 8 --image im:1 --pod-gpus 4 --pod-cpus 12 --namespace team"
    notebook = write_notebook(tmp_path, line, f"%%hvd\na = '''{AWKWARD}  \n\tb'''")
    files, job = documents(export(notebook, "mpijob", "--env", "A=$(B)", "--max-restarts", "3"))
    assert files["metadata"]["namespace"] == job["metadata"]["namespace"] == "team"
    script = files["data"]["job.py"]
    assert parts(script)[1][2] == f"a = '''{AWKWARD}  \n\tb'''"
    assert start_spec(script) == ClusterSpec(workers=8, threads=3, no_bind=True, env=("A=$(B)",))
    launcher, workers = job["spec"]["mpiReplicaSpecs"].values()
    assert (job["spec"]["slotsPerWorker"], workers["replicas"]) == (4, 2)
    assert job["spec"]["runPolicy"]["backoffLimit"] == 3
    (worker,), (starter,) = (part["template"]["spec"]["containers"] for part in (workers, launcher))
    assert worker["resources"]["limits"] == {"cpu": "12", "nvidia.com/gpu": "4"}
    assert worker["env"] == [{"name": "A", "value": "$$(B)"}]
    assert worker["securityContext"]["capabilities"]["add"] == ["NET_BIND_SERVICE"]
    assert workers["restartPolicy"] == "OnFailure"
    assert starter["resources"]["limits"] == {"cpu": "1", "memory": "1Gi"}
    assert " mpiexec -n 8 " in shlex.join(starter["command"])


@pytest.mark.parametrize(
    ("cells", "options", "words"),
    [
        ([START], "--to mpijob", "Add --image IMAGE"),
        ([START], "--to mpijob --image a --env HOME", "Define it in --pod-template"),
        ([START], "--to sbatch --launcher local", "is for slurm"),
        ([START], "--to script --max-restarts 1", "Give --max-restarts to `hvdnb run`"),
        ([START], "--to tfjob --image a", "start with --strategy tf"),
        ([START], "--to tfjob --image a --strategy tf --pod-gpus 2", "one worker in each pod"),
        (
            [START, "%%hvd\nhvd.rank()", "%%hvd\nhvdnb.fit(model)"],
            "--to tfjob --image a --strategy tf",
            "job:\n  cell 3: hvdnb.fit needs MPI",
        ),
    ],
)
def test_options_that_do_not_fit_the_kind_of_job(tmp_path, capsys, cells, options, words):
    assert "HOME" in os.environ
    assert words in refusal(capsys, write_notebook(tmp_path, *cells), *options.split())


def test_an_export_spares_other_files_and_says_what_may_surprise(tmp_path, capsys):
    notebook = write_notebook(tmp_path, "%hvd start -n 2 --env KEY=abc", "%%hvd\npass")
    (mine := tmp_path / "n.py").write_text("mine = 1")
    assert "has not exported it" in refusal(capsys, notebook, "-o", str(mine))
    assert "Add --to sbatch" in refusal(capsys, notebook, "-o", str(tmp_path / "n.sbatch"))
    words = ["export", str(notebook), "--to=sbatch", "-N", "2", "-o", str(tmp_path / "n.sbatch")]
    assert main(words) == main(words) == 0 and mine.read_text() == "mine = 1"
    notes = capsys.readouterr().err
    assert "-n 2 still holds" in notes and "values of KEY" in notes
