import re
import subprocess
import sys
import time

import pytest

import hvdnb

SHAPE_ERROR = """%%hvd
def step(rows):
    batch = np.ones((rows, 3 + r))
    total = batch @ np.ones((3, 2))
    return hvd.allgather_object(total)
step(4)"""
BREAKPOINT = """%%hvd
def work():
    value = 10 * (r + 1)
    {}
    total = sum(hvd.allgather_object(value))
    return total
print("total", work())"""


@pytest.mark.parametrize("line", ["%hvd debug", "%debug"])
def test_the_last_error_is_opened_on_the_rank_that_raised_first(kernel, line):
    assert "rank 1 failed" in kernel.run(SHAPE_ERROR).error
    typed = ["p batch.shape", "all batch.shape", "all rows", "w", "rank 0", "batch.shape", "u", "q"]
    said = kernel.ok(line, typed)
    assert said.prompts == ["(Pdb rank 1) "] * 5 + ["(Pdb rank 0) "] * 3
    assert "Rank 1 raised ValueError: matmul" in said.text
    assert re.search(r"> Cell In\[\d+\] \(3\)step\(\)\n-> total = batch @", said.text)
    assert "(4, 4)\nrank 0: (4, 3)\nrank 1: (4, 4)\nranks 0-1: 4\n" in said.text
    assert "-> return hvd.allgather_object(total)\n(4, 3)\n" in said.text
    assert "IPython" not in said.text


def test_a_rank_can_be_chosen_and_looked_at_twice(kernel):
    kernel.run("%%hvd\nif r: raise KeyError(r)")
    assert (
        "Rank 0 has raised no error. Choose from rank 1" in kernel.run("%hvd debug --rank 0").error
    )
    assert "no rank 7" in kernel.run("%hvd debug --rank 7").error
    kernel.ok("%hvd pull kept")
    assert (
        "Choose from rank 1" in kernel.ok("%hvd debug --rank 1", ["rank 0", "mended = 5", "c"]).text
    )
    assert "rank 0: NameError" in kernel.ok("%hvd debug", ["all mended"]).text  # Then an interrupt.
    kernel.ok("%%hvd\npass")
    assert "no error to debug" in kernel.run("%hvd debug").error


def test_the_frames_of_an_error_are_freed_before_the_next_cell(kernel):
    failing = "%%hvd\nimport weakref\ndef f():\n    global seen\n    big = np.ones(9); seen = weakref.ref(big); 1 / 0\nf()"
    kernel.run(failing)
    assert "ranks 0-1: True" in kernel.ok("%hvd debug", ["all seen() is big", "q"]).text
    assert kernel.ok("%%hvd\nprint(seen())").text == "None\n"


@pytest.mark.parametrize("stop", ["breakpoint()", "import pdb; pdb.set_trace()"])
def test_all_ranks_step_together_through_a_collective(kernel, stop):
    steps = ["n"] * (2 if sys.version_info >= (3, 13) else 1)  # It stops a line earlier.
    said = kernel.ok(BREAKPOINT.format(stop), ["all value", *steps, "p total", "all total", "c"])
    assert "Stopped on ranks 0-1" in said.text and "rank 0: 10\nrank 1: 20\n" in said.text
    assert "-> return total\n30\nranks 0-1: 30\ntotal 30\n" in said.text


def test_the_other_ranks_wait_for_one_at_a_breakpoint_and_that_is_no_stall(kernel):
    def slowly():
        time.sleep(3.5)
        return "value = 1"

    typed = [slowly, "all value", "rank 0", "c"]
    said = kernel.ok(BREAKPOINT.format("if r: breakpoint()"), typed)
    assert said.prompts == ["(Pdb rank 1) "] * 4 and "Rank 0 is not stopped" in said.text
    assert "rank 0: 10\nrank 1: 1\n" in said.text and "total 11" in said.text


@pytest.mark.parametrize("typed", [["q"], []], ids=["quit", "interrupt"])
def test_leaving_a_breakpoint_ends_the_cell_and_keeps_the_variables(kernel, typed):
    cell = "%%hvd\nreached = 1\ntry:\n    if r: breakpoint()\n    hvd.allgather_object(1)\nexcept Exception: time.sleep(9)\nreached = 2"
    assert "Stopped; the workers keep their variables" in kernel.run(cell, typed=typed).error
    assert kernel.ok("%%hvd\nimport sys; print(reached, sys.gettrace())").text == "1 None\n"


def test_stepping_at_the_top_of_a_cell_stays_in_the_cell(kernel):
    said = kernel.ok(
        "%%hvd\nprint('before')\nbreakpoint()\na = 1\nb = 2", ["n", "", "p a", "n", "c"]
    )
    assert said.text.startswith("before\n") and "-> b = 2\n1\n" in said.text
    assert "site-packages" not in said.text


@pytest.mark.parametrize("flags", ["", "--background", "--sweep a=1"])
def test_nothing_waits_where_nobody_can_answer(kernel, flags):
    said = kernel.ok(f"%%hvd {flags}\nbreakpoint()\nbreakpoint()\nprint('went on')").text
    said += kernel.ok("%hvd wait").text
    assert "nobody can answer" in said and "went on" in said
    said = kernel.run(f"%%hvd {flags}\ninput()")
    assert "input() cannot wait" in said.error + said.text + kernel.run("%hvd wait").error
    assert "nobody can answer" in kernel.ok("%hvd debug").text


@pytest.mark.slow
def test_a_batch_job_does_not_wait_at_a_breakpoint_though_its_input_is_open(tmp_path):
    (tmp_path / "job.py").write_text("breakpoint()\nprint('went on')")
    command = [sys.executable, "-m", "hvdnb", "run", "-n", "1", "--framework", "none", "job.py"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as job:
        assert job.wait(60) == 0 and "went on" in job.stdout.read()


def test_input_is_asked_once_for_all_ranks(kernel):
    cell = "%%hvd\nimport getpass; time.sleep(r / 2)\nprint(input('a? '), input('a? '), len(getpass.getpass()))"
    said = kernel.ok(cell, ["x", "y", "secret"])
    assert said.prompts == ["a? ", "a? ", "Password: "] and "x y 6" in said.text


def test_a_trials_error_is_opened_with_its_variables(kernel):
    kernel.ok("%%hvd --sweep p=1,0,2,3\nlater = p + 7\n1 / p")
    assert "(0, 7)" in kernel.ok("%hvd debug", ["!p, later", "q"]).text
    assert "NameError" in kernel.run("%%hvd\nlater").error


def test_a_breakpoint_inside_a_keras_fit(cluster, monkeypatch, capsys):
    typed = iter(["all x.shape", "c"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed, "c"))
    fit = """
class Stops(keras.layers.Layer):
    def call(self, x):
        if hvd.rank() == 1: breakpoint()
        return x * 2
model = keras.Sequential([keras.layers.Dense(3), Stops()]); model.compile("sgd", "mse")
len(hvdnb.fit(model, np.arange(16.0).reshape(8, 2), np.ones((8, 3)), batch_size=2, verify=False).epoch)"""
    assert cluster.run(fit) == [1, 1]
    said = capsys.readouterr().out
    assert re.search(r"rank 1: .*, 3\W", said), said
    with pytest.raises(hvdnb.UsageError, match="no error to debug"):
        cluster._session.debug(None)


def test_a_missing_import_of_hvdnb_is_named(kernel):
    assert "`import hvdnb` first" in kernel.run("hvdnb.current()").text
