"""The widget of a training cell, as someone in JupyterLab uses it."""

import re

import nbformat
import pytest
from bs4 import BeautifulSoup
from lab import SLOW_MS
from playwright.sync_api import expect

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]

START = """%load_ext hvdnb
%hvd start -n 2
from sklearn.datasets import load_digits
x, y = load_digits(return_X_y=True)"""
FIT = """%%hvd -i x,y
import keras
model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
history = hvdnb.fit(model, x / 16, y, epochs=60, batch_size=4, validation_split=0.2)"""
CHECK = """%%hvd
hvdnb.check_sync(model)
print("steps:", int(model.optimizer.iterations))"""
LOOP = """%%hvd
import time
print(f"<b>I am {hvd.rank()}</b>")
for step in (loop := hvdnb.progress(range(10**5))):
    time.sleep(0.01 + 0.04 * hvd.rank())
    loop.log({"<img src=x> $a$": hvd.allreduce(1 / (step + 1))})"""

BACKGROUND = """%%hvd --background
print("I am", hvd.rank())
for title, names in {"first": "abcde", "second": "f"}.items():
    for step in (loop := hvdnb.progress(range(3), title)):
        loop.log(dict.fromkeys(names, step))
for number in range(6):
    for step in hvdnb.progress(range(1), f"evaluate {number}"): pass"""


@pytest.fixture(scope="module")
def notebook(lab):
    lab.open_notebook("curves.ipynb", START, FIT)
    lab.start_cell(0)
    expect(lab.await_cell(0)).to_contain_text("2 workers, ready")
    return lab


def points(output, kind="training"):
    return len(output.locator(f"polyline.{kind}").first.get_attribute("points").split())


def test_train_watch_stop_and_go_on(notebook):
    lab, output = notebook, notebook.output(1)
    lab.start_cell(1)
    expect(output.locator("circle").nth(7)).to_be_attached(timeout=SLOW_MS)
    expect(output).to_contain_text(re.compile(r"epoch \d+/60.*step \d+/180.*samples/s, .* left"))
    expect(output.locator("tr + tr")).to_have_text([re.compile(r"ms.*%.*MiB")] * 2)
    before, height = points(output), output.bounding_box()["height"]
    expect(output).to_contain_text(re.compile(r"epoch [1-5]\d/60"), timeout=SLOW_MS)
    assert points(output) > before and output.bounding_box()["height"] == height

    output.scroll_into_view_if_needed()
    lab.screenshot("dashboard-light", lab.cell(1))
    output.get_by_role("button", name="Stop").press("Enter")
    expect(lab.await_cell(1)).to_contain_text("the workers keep their variables")
    expect(output.locator(".jp-RenderedImage img")).to_be_visible()
    lab.screenshot("summary-light", lab.cell(1))
    # One line without a rank's label: both have taken the same number of steps.
    expect(lab.run(CHECK)).to_have_text(re.compile(r"^steps: \d+\s*$"))


def test_a_straggler_and_each_ranks_output_as_text(notebook):
    lab, index = notebook, notebook.add_cell(LOOP)
    output = lab.output(index)
    lab.start_cell(index)
    expect(output.locator("tr + tr").nth(1)).to_contain_text("straggler")
    expect(output.get_by_role("status")).to_contain_text("the others wait for rank 1")
    output.get_by_title("Rank 1", exact=True).click()
    expect(output.get_by_label("Output of rank 1")).to_have_text("<b>I am 1</b>")
    expect(output.get_by_role("img")).to_contain_text("<img src=x> $a$")
    assert output.locator("img[src=x], pre b").count() == 0

    lab.set_theme("Dark")
    lab.screenshot("dashboard-dark", lab.cell(index))
    lab.command("application:toggle-left-area")
    lab.page.set_viewport_size({"width": 480, "height": 900})
    box = output.locator(".hvdnb-dashboard")
    box.scroll_into_view_if_needed()
    lab.screenshot("dashboard-narrow")
    assert box.evaluate("box => box.scrollWidth <= box.clientWidth")
    lab.page.set_viewport_size({"width": 1280, "height": 800})

    lab.reload()
    output = lab.output(index)
    position = output.get_by_role("progressbar")
    expect(position).to_be_visible(timeout=40_000)
    expect(position).not_to_have_attribute("aria-label", position.get_attribute("aria-label"))
    output.get_by_role("button", name="Stop").click()
    expect(output.get_by_role("status")).to_have_text("Stopped")
    expect(lab.run(CHECK)).to_contain_text("steps:")
    lab.set_theme("Light")


def test_an_export_with_the_dialogs_defaults_is_readable_and_has_the_curves(notebook):
    lab = notebook
    output = lab.run(BACKGROUND)
    lab.run("%hvd wait")
    expect(output.locator("img")).to_be_visible()
    expect(output).to_contain_text("The cell has ended")
    lab.screenshot("summary-of-several", output)
    lab.command("notebook:export-to-format", format="html")
    expect(lab.page.get_by_label("Sanitize HTML output")).to_be_checked()
    # The page would open the address in a new window, to download it.
    lab.page.evaluate("() => { window.open = address => { window.exported = address; }; }")
    lab.page.locator(".jp-Dialog .jp-mod-accept").click()
    address = lab.page.wait_for_function("window.exported").json_value()
    html = lab.server.request("GET", address.removeprefix(lab.server.url)).text
    page = BeautifulSoup(html, "html.parser")
    summaries = [part.get_text() for part in page.select(".jp-OutputArea .jp-RenderedHTML")]
    assert summaries and all("step " in text and "<" not in text for text in summaries)
    assert summaries[-1].count("evaluate") == 6 and "Output of rank 1" in summaries[-1]
    pictures = [image["width"] for image in page.select(".jp-RenderedImage img")]
    assert pictures[-1] == "1020" and len(pictures) == len(summaries)


def test_an_untrusted_copy_shows_the_curves_without_widget_state(notebook):
    lab = notebook
    lab.page.evaluate("() => jupyterapp.shell.currentWidget.context.save()")
    saved = nbformat.read(lab.server.root / "curves.ipynb", 4)
    assert "widgets" not in saved.metadata
    saved.cells = saved.cells[1:2]
    nbformat.write(saved, lab.server.root / "copy.ipynb")
    lab.command("docmanager:open", path="copy.ipynb", kernelPreference={"shouldStart": False})
    output = lab.page.get_by_role("tabpanel", name="copy.ipynb").locator(".jp-Cell-outputArea")
    expect(output.locator("img")).to_have_js_property("naturalWidth", 1360)
    expect(output).to_contain_text("samples/s")
    lab.screenshot("summary-untrusted", output)
