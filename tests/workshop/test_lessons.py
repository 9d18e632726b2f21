"""Executes the lessons, solutions included, in a copy made by `hvdnb examples`."""

import os
import re
from importlib.util import find_spec

import nbformat
import pytest
from nbclient import NotebookClient
from sandbox import require
from support import processes_of

from hvdnb.cli.main import main
from hvdnb.tools import lessons

NAMES = sorted(path.stem for path in lessons.installed_folder().glob("[0-9]*.ipynb"))
NEED_DEBIANS_DATA = ("04", "05")
# The notes that a lesson brings about on purpose.
TAUGHT = {"07": "drifted|rescuing", "10": "were cleared", "11": "nobody can answer|loss became"}


def figures(text, label):
    return [float(number) for number in re.findall(rf"{label} ([\d.]+)", text)]


def check_01(text):
    assert "[1] I am rank 1\nThere are 2 of us" in text
    assert min(figures(text, "Test accuracy:") + figures(text, "Accuracy now:")) >= 0.95


def check_02(text):
    assert "sum     [11. 22.]" in text and "allgather [ 1.  2. 10. 20.]" in text
    assert "1.,   4.,   9., 100., 400." in text
    assert figures(text, "means:") == [8.5] and figures(text, "mean:") == [7.2]


def check_03(text):
    assert text.count("same as one process") == 5 and "off by" not in text


def check_04(text):
    (distributed,), (alone,) = figures(text, "Test accuracy:"), figures(text, "One process:")
    assert distributed > 0.8 and distributed == pytest.approx(alone, abs=2e-4)
    assert re.search(r"(?i)resum.*epoch", text)


def check_05(text):
    assert "10000 guesses" in text and "(10000, 10)" in text and "The export agrees: True" in text
    assert figures(text, "plain:") > figures(text, "both:")


def check_06(text):
    assert text.count("threads: 1") == 2 and "30-39,70-79" in text
    assert "efficiency" in text and text.count("communicating") == 2


def check_07(text):
    faults = ["%%hvd -i rate", "KeyError: 1", "out of step", "SIGKILL", "drifted apart"]
    assert [fault for fault in faults if fault not in text] == []
    assert "hours of work 2.0" in text and "time.sleep(600)" in text and "total: 2.0" in text
    assert "Still here: hours of work" in text
    # Only the model that had drifted apart.
    assert re.findall(r"(?m)^(.*?) +1 +LOST", text) == ["history, model"]


def check_08(text):
    assert "replicas: 2" in text and "The same weights: True" in text
    assert figures(text, "Accuracy:")[0] > 0.7


def check_09(text):
    wanted = ["--partition=teaching", "apptainer exec", "kind: Job", "sbatch ", "ranks are [0, 1]"]
    assert [part for part in wanted if part not in text] == []
    assert re.search(r"(?m)^7 ", text)


def check_10(text):
    assert "total: 3.0" in text and "ValueError: a bad batch" in text
    (here,), (there,) = figures(text, "Sequential in the notebook:"), figures(text, "the workers:")
    assert here == there > 0.8


def check_11(text):
    assert "Rank 1 raised ValueError: cannot convert float NaN" in text and "in row 1500." in text
    assert (
        figures(text, "Best accuracy:")[0] > 0.85 and "[trial 1] workers in this trial: 2" in text
    )


def shown(output):
    return output.get("text") or output.get("evalue") or output.get("data", {}).get("text/plain")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.system] * n.startswith(NEED_DEBIANS_DATA)) for n in NAMES],
)
@pytest.mark.slow
def test_a_lesson_shows_what_it_teaches(name, tmp_path, monkeypatch):
    if "pytorch" in name:
        require(find_spec("torch"), "PyTorch")
    assert main(["examples", str(tmp_path)]) == 0
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "output/state"))
    before = set(os.listdir(tmp_path))
    notebook = nbformat.read(tmp_path / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}}).execute()

    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in cells:
        has_failed = any(output.output_type == "error" for output in cell.outputs)
        assert has_failed == ("raises-exception" in cell.metadata.get("tags", [])), cell.source
    text = "\n".join(str(shown(output)).rstrip() for cell in cells for output in cell.outputs)
    print(text)
    globals()[f"check_{name[:2]}"](text)
    noise = re.findall(r"(?m)^.*(?:[IWE]\d{4} |absl|WARNING|Warning|hvdnb: ).*", text)
    assert [line for line in noise if not re.search(TAUGHT.get(name[:2], "^$"), line)] == []
    assert set(os.listdir(tmp_path)) - before <= {"output", "__pycache__"}
    assert processes_of(tmp_path / "output/state") == []


def solution_heading(notebook):
    return ["solution" in cell.metadata.get("tags", []) for cell in notebook.cells].index(True)


@pytest.mark.parametrize("name", NAMES)
def test_a_lesson_has_its_parts(name):
    folder = lessons.installed_folder()
    notebook = nbformat.read(folder / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    pictures = re.findall(r"!\[.+\]\((.+)\)", prose)
    assert "**Goal:**" in prose and "## Exercise" in prose
    assert pictures and set(pictures) <= set(map(str, lessons.lesson_files(folder)))
    # IPython knows a cell magic only on the first line.
    answer, _, solution = notebook.cells[solution_heading(notebook) - 1 :][:3]
    assert answer.source.startswith("%%hvd") == solution.source.startswith("%%hvd")
    assert not any(cell.get("outputs") for cell in notebook.cells)
    assert f"({name}.ipynb)" in (folder / "README.md").read_text()
