"""`hvdnb run`, as a command."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from batch_support import (
    DATA,
    HOLDING_FIT,
    HVDNB,
    MODEL,
    SECONDS,
    assert_trained_as_one_process,
    finished,
    saved_steps,
    started,
    write_notebook,
)
from support import eventually

from hvdnb.cli import run
from hvdnb.cli.main import main
from hvdnb.client import registry
from hvdnb.config.arguments import Parser, start_options

pytestmark = pytest.mark.slow

LOAD = "import numpy as np\nx = np.load('x.npy')\ny = x.sum(axis=1, keepdims=True)"
# Written for horovodrun. Rank 1 is killed once, in the second epoch.
SCRIPT = f"""\
import argparse, atexit, os, signal, sys
import horovod.keras as hvd
import hvdnb
from beside import EPOCHS
{LOAD}
hvd.init()
parser = argparse.ArgumentParser()
parser.add_argument("-n")
{MODEL}
def crash(epoch, logs):
    print("epoch", epoch)
    if epoch == 1 and hvd.rank() == 1 and not os.path.exists("crashed"):
        open("crashed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
if __name__ == "__main__":
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=crash)]
    hvdnb.fit(model, x, y, epochs=EPOCHS, batch_size=4, shuffle=False, checkpoint="saved", callbacks=callbacks)
    print(parser.parse_args().n, os.path.basename(__file__), os.environ["OMP_NUM_THREADS"])
    if hvd.rank() == 0:
        atexit.register(np.save, "w.npy", model.get_weights()[0])
        left_open = open("left_open", "w")
        left_open.write("flushed")
    sys.exit(0)
"""


@pytest.fixture
def folder(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(32, 3)).astype("float32"))
    before = {record.name for record in registry.running()}
    yield tmp_path
    assert {record.name for record in registry.running()} <= before


@pytest.mark.parametrize(
    ("line", "options", "command"),
    [
        ("-np 2 python train.py --lr 1 -h", {"workers": "2"}, "train.py --lr 1 -h"),
        ("-H a:1 --no-bind python3 -u a.py -n 3", {"hosts": ["a:1"], "no_bind": True}, "a.py -n 3"),
        ("--mpi-args --verbose -- /e/python a.py", {"mpi_args": "--verbose", "python": "/e/python"}, "a.py"),
        ("--threads=1 a.ipynb -n 3", {"threads": "1", "workers": "3"}, "a.ipynb"),
    ],
)  # fmt: skip
def test_options_end_at_the_script(line, options, command):
    parser = Parser("hvdnb run")
    run.add_arguments(parser)
    arguments = run.parse(parser, line.split())
    assert start_options(arguments) == options
    assert [arguments.file, *arguments.script_arguments] == command.split()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-np 2", "FILE"),
        ("missing.py", "missing.py cannot be read"),
        ("broken.py", "line 2"),
        ("notebook.json", "is a notebook"),
        ("-n 2 job.ipynb", "no `%hvd start` line"),
        ("python -m train", "Give the script's path"),
        ("--keep broken.py", "Leave --keep out"),
        ("--max-restarts many broken.py", "not a whole number"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, monkeypatch, capsys, line, words):
    monkeypatch.chdir(tmp_path)
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    (tmp_path / "broken.py").write_text("a = 1\ndef broken(:\n")
    for name in ("job.ipynb", "notebook.json"):
        write_notebook(tmp_path, "a = 1", name=name)
    assert main(["run", *line.split()]) == 2
    assert words in capsys.readouterr().err


def test_a_horovod_script_resumes_after_a_lost_worker(folder):
    (folder / "code").mkdir()
    (folder / "code" / "train.py").write_text(SCRIPT, encoding="utf-8-sig", newline="\r\n")
    (folder / "code" / "beside.py").write_text("EPOCHS = 3")
    options = ["-np", "2", "-H", "localhost:2", "--threads", "1", "--max-restarts", "1"]
    status, log = finished([*HVDNB, "run", *options, "python", "code/train.py", "-n", "7"], folder)
    assert status == 0, log
    first, second = log.split("hvdnb: restart 1 of 1")
    assert "Rank 1 on localhost was killed by signal 9" in first and "%hvd" not in first
    assert "epoch 0" not in second and "fit  epoch 3/3" in second and "7 train.py 1\n" in second
    assert (folder / "left_open").read_text() == "flushed"
    assert_trained_as_one_process(folder, epochs=3)


@pytest.mark.long
def test_a_failing_rank_fails_the_job_without_a_restart(folder):
    (folder / "a.py").write_text(
        "import sys, horovod.keras as hvd\n"
        "if hvd.rank() == 1:\n    sys.exit(3)\n"
        "print(*['x' * 999] * 2000, 'the end', sep='\\n')\nhvd.allreduce(1.0)\n"
    )
    status, log = finished([*HVDNB, "run", "-n", "2", "--max-restarts", "1", "a.py"], folder)
    assert status == 1 and "restart" not in log and "output is cut" not in log
    assert "rank 1 failed" in log and "a.py, line 3\n    sys.exit(3)\nSystemExit: 3" in log


def test_workers_that_cannot_be_freed_are_ended_and_not_replaced(folder):
    (folder / "a.py").write_text(
        "from mpi4py import MPI\nassert MPI.COMM_WORLD.rank == 0\nMPI.COMM_WORLD.Barrier()\n"
    )
    options = ["-n", "2", "--framework", "none", "--restart-after", "6s"]
    status, log = finished([*HVDNB, "run", *options, "a.py"], folder)
    assert status == 1 and "AssertionError" in log, log
    assert "the workers are ended (see" in log and "so the workers were ended" in log


@pytest.mark.timeout(2 * SECONDS)
def test_a_terminated_notebook_saves_first_and_resumes(folder):
    start = "%load_ext hvdnb\n%matplotlib inline\n%hvd start -N 9 --keep --env SLOW_STEP=5"
    cells = start, f"!echo from a shell\n{LOAD}", f"%%hvd -i x,y\n{HOLDING_FIT}", "print('after')"
    notebook = write_notebook(folder, *cells, "%%hvd -r 1\nundefined")
    command = [*HVDNB, "run", notebook, "--launcher", "local", "-n", "2"]
    (folder / "elsewhere").mkdir()
    with started(command, folder / "elsewhere") as job:
        assert eventually(lambda: (folder / "held").exists() or job.poll(), SECONDS)
        job.send_signal(signal.SIGTERM)
        status, log = job.wait(SECONDS), job.log.read_text()
    assert status == 143 and "stopped by SIGTERM" in log and "after\n" not in log, log
    assert saved_steps(folder) == [3]
    status, log = finished(command, folder)
    assert status == 1 and "from a shell" in log and "after\n" in log, log
    assert "hvdnb: cell 5: rank 1 failed:\n  Cell In[5], line 1" in log
    assert_trained_as_one_process(folder, epochs=2)


def test_a_dry_run_runs_no_cell(tmp_path):
    notebook = write_notebook(tmp_path, DATA, "%load_ext hvdnb\n%hvd start -n 2", DATA)
    status, log = finished([*HVDNB, "run", notebook, "-n", "3", "--dry-run"], tmp_path)
    assert status == 0 and "-n 3 " in log, log
    assert not (tmp_path / "x.npy").exists()


@pytest.mark.parametrize(("options", "is_told"), [([], True), (["--framework", "none"], False)])
def test_a_script_for_torchrun_is_told_of_the_framework(tmp_path, options, is_told):
    (tmp_path / "job.py").write_text("import torch\ntorch.distributed.init_process_group('gloo')")
    command = [sys.executable, "-m", "hvdnb", "run", "--dry-run", *options, "job.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert ("Add --framework torch" in said) == is_told
