"""The dashboard's model and markup, fed with simulated ranks."""

import io
import os
import re
import subprocess
import sys
import time
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st
from nbconvert.filters.strings import clean_html
from PIL import Image
from support import eventually

from hvdnb.agent.usage import Usage
from hvdnb.client.job import Job
from hvdnb.client.tasks import MOST_POINTS, Curve, Task
from hvdnb.jupyter.dashboard import markup
from hvdnb.jupyter.dashboard.charts import charts, training_picture
from hvdnb.jupyter.dashboard.svg import as_svg
from hvdnb.jupyter.dashboard.widget import Dashboard
from hvdnb.placement.layout import Placement
from hvdnb.protocol.events import MOST_METRICS, Finished, Output, Progress


def report(step, **fields):
    usual = {
        "task": 1,
        "title": "fit",
        "epoch": 1,
        "epochs": 2,
        "step": step,
        "steps": 1000,
        "total_steps": step,
    }
    usual |= {"seconds": step / 10, "samples_per_second": 50.0, "step_seconds": 0.1, "waiting": 0.5}
    return Progress(
        **usual | {"metrics": {"loss": "1"}, "ends_epoch": False, "done": False} | fields
    )


def task_of(*reports):
    task = Task(0, reports[0])
    for each in reports:
        task.add(0, each)
    return task


@pytest.fixture
def large_job():
    placements = [Placement(r, f"h{r // 8}", r % 8, [r % 8], 0, str(r % 8), 1) for r in range(256)]
    ranks = SimpleNamespace(size=256, placements=placements, backlog=[], check_alive=lambda: None)
    ranks.record = SimpleNamespace(state=lambda: SimpleNamespace(is_rescuing=False))
    job = Job(ranks, "id", range(256)).start()
    job.read_usage = dict
    job.tell = lambda rank, event: ranks.listener("id", rank, event)
    yield job
    for rank in range(256):
        job.tell(rank, Finished())
    assert job.done.wait(30)


def test_256_ranks_send_few_and_small_updates(large_job):
    dashboard, sent = Dashboard(large_job, is_background=False), []
    dashboard.comm.send = lambda data, **_: sent.append(len(str(data)))
    began, step = time.monotonic(), 0
    while time.monotonic() < began + 2 or len(sent) < 3:
        step += 1
        for rank in range(256):
            large_job.tell(rank, report(step))
            large_job.tell(rank, Output([["stdout", f"step {step} of rank {rank} " * 5]]))
            dashboard.update()
        time.sleep(0.05)
    assert len(sent) <= 10 * (time.monotonic() - began) and max(sent) < 250_000


def test_many_ranks_are_grouped_by_host_and_the_straggler_stays_in_sight(large_job):
    for rank in range(256):
        large_job.tell(
            rank, report(100, waiting=0.0 if rank == 250 else 0.5, data="9 rows, <own>", input=0.25)
        )
    assert eventually(lambda: large_job.tasks and len(large_job.tasks[1].reports) == 256, 10)
    usage = {rank: Usage(rank, True, 0.5, 2**30, 0.75, 2**29) for rank in range(256)}
    html = markup.body(large_job, usage, is_live=True)
    rows = [re.findall(r">([^<]*)</td>", row) for row in html.split("<tr")[2:]]
    assert len(rows) == 16 and rows[-1][1] == "17 more hosts"
    shown = "248-255|h31|8 GPUs|100 ms|25%|44%|50%|8.0 GiB|75%|4.0 GiB|straggler: rank 250"
    assert rows[-2] == shown.split("|")
    assert "12,800 samples/s, 3 min left" in html and "9 rows, &lt;own&gt;" in html


def test_a_curve_is_drawn_when_another_rank_has_reported_the_same_before():
    task = Task(1, report(4))
    task.add(1, report(4))
    task.add(0, report(4))
    assert task.curves["loss"].points == [(0.004, 1.0)]


def test_every_metric_of_every_fit_has_its_curve(large_job):
    metrics = dict.fromkeys(["a", "b", "c", "d", "loss", "val_loss"], "1")
    large_job.tell(0, report(5, metrics=metrics, done=True))
    large_job.tell(0, report(5, task=2))
    assert eventually(lambda: len(large_job.tasks) == 2, 10)
    drawn = re.findall(r'"(\w+) curve"', markup.body(large_job, {}, is_live=True))
    assert drawn == ["loss", "a", "b", "c", "d", "loss"]


def test_evaluations_do_not_push_a_fit_out_and_what_is_left_out_is_said(large_job):
    large_job.tell(0, report(5, done=True))
    for number in range(2, 21):
        large_job.tell(0, report(5, task=number, title="evaluate", done=True))
    large_job.tell(0, report(5, task=21, metrics={f"m{i}": "1" for i in range(MOST_METRICS)}))
    assert eventually(lambda: large_job.tasks_left_out == 9 and 21 in large_job.tasks, 10)
    assert list(large_job.tasks) == [1, *range(11, 22)]
    html = markup.body(large_job, {}, is_live=True)
    assert "loss curve" in html and "Not shown: 9 earlier tasks" in html
    assert html.count("Only the first 24 values") == 1


def test_a_sanitised_summary_reads_as_text(large_job):
    large_job.tell(0, report(5, metrics={"loss": "1", "mae": "2"}))
    for rank in range(10):
        large_job.tell(rank, Output([["stdout", f"I am {rank}"]]))
    assert eventually(lambda: "I am 9" in large_job.transcripts()[9], 10)
    text = BeautifulSoup(clean_html(markup.summary(large_job, {})), "html.parser").get_text()
    assert "<" not in text and "fit epoch 1/2 step 5/1000 50 samples/s" in text
    assert "loss 1 mae 2" in text and "I am 7" in text and "the output of ranks 8-9" in text


def test_a_million_steps_keep_a_curve_small_and_true():
    curve = Curve()
    for step in range(1_000_000):
        curve.add(step, 2.0 * step)
    assert MOST_POINTS / 2 <= len(curve.points) <= MOST_POINTS
    assert all(y == 2 * x for x, y in curve.points) and curve.points[-1][0] > 990_000


def test_validation_is_drawn_once_an_epoch():
    ends = {"metrics": {"loss": "2", "val_loss": "3"}, "ends_epoch": True}
    within = report(500, epoch=2, metrics={"loss": "1", "val_loss": "3"})
    task = task_of(report(500), report(1000, **ends), within, report(1000, epoch=2, **ends))
    assert task.curves["val_loss"].points == [(1, 3), (2, 3)]
    assert task.curves["loss"].points == [(0.5, 1), (1, 2), (1.5, 1), (2, 2)]


@settings(deadline=None, max_examples=50)
@given(st.text(max_size=30), st.lists(st.floats(width=32), min_size=1, max_size=5), st.booleans())
def test_any_name_and_values_give_a_picture_with_only_our_own_elements(name, values, has_steps):
    steps = 1000 if has_steps else None
    reports = [
        report(i, steps=steps, metrics={f"<a>{name}": f"{v:.4g}"}) for i, v in enumerate(values)
    ]
    task = task_of(*reports)
    for chart in charts(task):
        tags = {node.tag.partition("}")[2] for node in ElementTree.fromstring(as_svg(chart)).iter()}
        assert tags <= {"svg", "text", "path", "polyline", "circle"}
    if picture := training_picture([(name, task)] * 2):
        assert Image.open(io.BytesIO(picture._repr_png_()[0])).size == (680, 768)


def test_a_picture_has_a_line_in_each_charts_place():
    names = ["a", "b", "c", "d", "loss"]
    task = task_of(*(report(i, metrics=dict.fromkeys(names, str(i))) for i in (1, 500, 1000)))
    picture = training_picture([("fit", task)])
    image = Image.open(io.BytesIO(picture._repr_png_()[0])).convert("RGBA")
    tiles = [image.crop((x, y, x + 680, y + 340)) for y in (0, 340) for x in (0, 680, 1360)]
    blue = [sum(n for n, (r, _, b, a) in tile.getcolors() if a and b > r + 100) for tile in tiles]
    assert [count > 500 for count in blue] == [True] * 5 + [False]
    assert repr(picture) == "Curves of loss, a, b, c, d"


def test_a_terminal_gets_a_few_lines_of_text(clusters, tmp_path):
    name = clusters(2).name
    cell = "for e in range(50):\n    for i in hvdnb.progress(range(1000), 'mine'): pass"
    script = f"%load_ext hvdnb\n%hvd attach {name}\nget_ipython().run_cell({'%%hvd' + chr(10) + cell!r});"
    command = [sys.executable, "-m", "IPython", "--HistoryManager.enabled=False", "-c", script]
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    lines = subprocess.run(
        command, env=environment, capture_output=True, text=True
    ).stderr.splitlines()
    assert 1 <= len(lines) <= 4 and lines[-1].startswith("mine  epoch 50  step 1000/1000"), lines
