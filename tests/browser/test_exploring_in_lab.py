"""The debugger, a sweep and a comparison, as someone in JupyterLab uses them."""

import re

import pytest
from lab import SLOW_MS
from playwright.sync_api import expect

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]

STEP = """%%hvd
import numpy as np
def step(batch):
    return hvd.allgather_object((batch @ np.ones((3, 2))).shape)
print(step(np.ones((4, {}))))"""
SWEEP = """%%hvd --sweep rate=0.5,0.1,0.02,0 -o loss
import time
loss = 1
for step in (loop := hvdnb.progress(range(60 if rate else 10**6))):
    time.sleep(0.02); loss *= 1 - rate / 5; loop.log(loss=loss)"""


@pytest.fixture(scope="module")
def notebook(lab):
    lab.open_notebook("explore/a.ipynb", "%load_ext hvdnb\n%hvd start -n 2 --framework none")
    lab.start_cell(0)
    expect(lab.await_cell(0)).to_contain_text("2 workers, ready")
    return lab


def test_a_shape_error_is_inspected_fixed_and_run_on(notebook):
    lab = notebook
    expect(lab.run(STEP.format("3 + hvd.rank()"))).to_contain_text("rank 1 failed")
    lab.start_cell(cell := lab.add_cell("%hvd debug"))
    lab.answer(cell, "all batch.shape", "rank 1: (4, 4)")
    lab.answer(cell, "q", "(Pdb rank 1)")
    lab.screenshot("debug", lab.await_cell(cell))
    expect(lab.run(STEP.format("3"))).to_contain_text("[(4, 2), (4, 2)]")


def test_a_sweep_is_watched_stopped_and_compared_from_the_sidebar(notebook):
    lab = notebook
    lab.start_cell(cell := lab.add_cell(SWEEP))
    output = lab.output(cell)
    expect(output).to_contain_text("4 trials: 3 finished, 1 running", timeout=SLOW_MS)
    expect(output.locator("polyline")).to_have_count(4)
    expect(output.locator("tr")).to_have_count(5)
    lab.screenshot("sweep", output)
    output.get_by_role("button", name="Stop").click()
    expect(lab.await_cell(cell)).to_contain_text("Stopped")
    expect(lab.run("[each and round(each, 1) for each in loss]")).to_contain_text(
        "[0.0, 0.3, 0.8, None]"
    )

    lab.command("hvdnb:show")
    sidebar = lab.page.get_by_role("region", name="Horovod Clusters")
    sidebar.get_by_label(re.compile("4 trials")).check()
    sidebar.get_by_role("button", name="Compare the Chosen").click()
    expect(lab.page.get_by_role("tabpanel", name="a.ipynb")).to_contain_text(
        re.compile(r"● \d+\.2\s*finished\s*0\.02")
    )
    lab.screenshot("compare")


def test_the_notification_of_a_death_recovers_the_variables(notebook):
    lab = notebook
    lab.run("%%hvd\nimport os; precious = 42")
    lab.run("%%hvd\nif hvd.rank(): os.kill(os.getpid(), 9)\nhvd.allgather_object(0)")
    toast = lab.page.locator(".jp-Notification-Toast-error")
    cells = len(lab.sources())
    toast.get_by_role("button", name="Recover").click()
    expect(lab.await_cell(cells)).to_contain_text("what became of them")
    expect(lab.run("%%hvd\nprint(precious)")).to_contain_text("42")
    expect(toast).to_have_count(0)
