import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from lab import SLOW_MS
from playwright.sync_api import expect
from sandbox import require
from staging import Stage, gpu_nodes
from support import eventually

pytestmark = pytest.mark.system
BUNDLE = Path(__file__).parents[2] / "extension" / "bundle.py"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
TRAIN = f"""%%hvd
import keras, numpy as np
print({MARKUP!r}, 'from', hvd.rank())
model = keras.Sequential([keras.layers.Dense(1)])
model.compile('sgd', 'mse')
hvdnb.fit(model, np.ones((4096, 2)), np.ones(4096), epochs=10**5)"""


@pytest.fixture(scope="module")
def built():
    require(shutil.which("npm"), "Node")
    subprocess.run([sys.executable, BUNDLE], check=True)


@pytest.fixture
def sidebar(built, lab):
    lab.command("hvdnb:show")
    yield lab.page.get_by_role("region", name="Horovod Clusters")
    assert not [error for error in lab.errors if "hvdnb-sidebar" in error]


@pytest.fixture
def stage(lab_server):
    stage = Stage(lab_server)
    yield stage
    stage.clear()


def row(sidebar, name):
    return sidebar.locator(".hvdnb-cluster").filter(has_text=name).first


def confirm(lab, verb):
    lab.page.locator(".jp-Dialog").get_by_role("button", name=verb, exact=True).click()


def test_the_form_checks_and_writes_its_line_by_keyboard(sidebar, lab):
    page, keys = lab.page, lab.page.keyboard
    (lab.server.root / "form").mkdir()
    (lab.server.root / "form/hvdnb.toml").write_text("[profiles.big]\nnodes = 4")
    lab.open_notebook("form/form.ipynb", "%%hvd\nprint(1)")
    dialog, preview = page.locator(".jp-Dialog"), page.get_by_label("The new line")
    expect(sidebar).to_contain_text("No workers are running.")
    lab.screenshot("empty")

    palette = page.locator(".lm-CommandPalette-input")

    def open_palette():
        """It closes when the new notebook takes the focus."""
        if not palette.is_visible():
            keys.press("Control+Shift+C")
        page.wait_for_timeout(1000)
        return palette.is_visible()

    assert eventually(open_palette, 20)
    palette.fill("Start Workers")
    expect(page.locator(".lm-CommandPalette-item.lm-mod-active")).to_contain_text("Start Workers")
    keys.press("Enter")
    expect(dialog.get_by_label("--launcher")).to_be_focused()
    expect(dialog.get_by_label("--profile").locator("option")).to_have_text(["None", "big"])
    expect(dialog.get_by_label("--partition")).to_have_count(0)
    place = dialog.get_by_role("button", name="Cancel").last.bounding_box()
    keys.type("Slurm")
    keys.press("Tab")
    keys.press("Tab")
    keys.type("many")
    keys.press("Enter")
    expect(dialog.get_by_role("alert")).to_contain_text("--workers: 'many' is not a count")
    assert dialog.get_by_role("button", name="Cancel").last.bounding_box() == place
    lab.screenshot("form-error")

    dialog.get_by_label("--workers").fill("8")
    dialog.get_by_label("--partition").fill("a $& {b}")
    line = "%hvd start -n 8 --launcher slurm --partition 'a $& {{b}}'"
    expect(preview).to_have_text(line)
    dialog.get_by_role("button", name="Insert", exact=True).press("Enter")
    expect(lab.cell(0)).to_contain_text("--partition")
    assert lab.sources() == [f"%load_ext hvdnb\n{line}", "%%hvd\nprint(1)"]

    sidebar.get_by_text("Start Workers…").press("Enter")
    expect(dialog.get_by_label("--partition")).to_have_value("a $& {b}")
    dialog.get_by_label("--launcher").select_option("local")
    dialog.get_by_text("More options").press("Enter")
    dialog.get_by_label("--env").fill("A=$&\nB=2")
    lab.screenshot("form-more")
    confirm(lab, "Replace")
    expect(lab.cell(0)).to_contain_text("local")
    line = "%hvd start -n 8 --launcher local --env 'A=$&' --env B=2"
    assert lab.sources() == [f"%load_ext hvdnb\n{line}", "%%hvd\nprint(1)"]


@pytest.mark.timeout(360)
def test_a_cluster_is_started_watched_interrupted_restarted_and_stopped(sidebar, lab):
    page = lab.page
    lab.open_notebook("train.ipynb")
    sidebar.get_by_title("Start workers").first.click()
    page.get_by_label("--workers").fill("2")
    page.get_by_label("--name").fill("digits")
    confirm(lab, "Insert and Run")
    digits, status = row(sidebar, "digits"), page.locator(".hvdnb-status")
    expect(digits).to_contain_text("Starting")
    expect(lab.await_cell(0)).to_contain_text("digits: 2 workers")
    expect(digits).to_contain_text("Idle · 2 workers")

    training = lab.add_cell(TRAIN)
    lab.start_cell(training)
    expect(status).to_have_text("Busy · 2 workers")
    expect(sidebar.get_by_role("meter", name="Rank 1")).not_to_have_attribute("aria-valuenow", "0")
    sidebar.get_by_label("Whose log").select_option("1")
    expect(sidebar.get_by_role("log")).to_contain_text(f"{MARKUP} from 1")
    lab.screenshot("busy-light")
    sidebar.get_by_role("button", name="Interrupt digits").press("Enter")
    expect(lab.await_cell(training)).to_contain_text("Stopped; the workers keep their variables")
    expect(digits).to_contain_text("Idle")
    expect(sidebar.get_by_role("button", name="Interrupt digits")).to_be_focused()
    expect(lab.run("%%hvd\nprint('layers:', len(model.layers))")).to_contain_text("layers: 1")

    # This rewrites every cell that reaches the kernel, and must not catch the restart.
    lab.run("%hvd auto on")
    lab.start_cell(training)
    expect(digits).to_contain_text("Busy")
    lab.reload()
    expect(digits).to_contain_text("Busy · 2 workers")

    sidebar.get_by_role("button", name="Restart digits").click()
    expect(page.locator(".jp-Dialog")).to_contain_text("All variables on the workers will be lost")
    confirm(lab, "Restart")
    expect(digits).to_contain_text("Restarting")
    expect(digits).to_contain_text("Idle · 2 workers", timeout=SLOW_MS)
    expect(sidebar.locator(".hvdnb-cluster").filter(has_text="digits")).to_have_count(1)
    fresh = lab.run("%%hvd\nprint(hvd.size(), 'model' in globals())")
    expect(fresh).to_contain_text("2 False")

    # The link follows a rename, which the kernel does not hear of.
    page.evaluate("() => jupyterapp.shell.currentWidget.context.rename('renamed.ipynb')")
    lab.command("launcher:create")
    expect(page).not_to_have_title(re.compile("renamed"))
    digits.get_by_role("button", name="renamed.ipynb").click()
    expect(page).to_have_title(re.compile("renamed"))

    sidebar.get_by_role("button", name="Stop digits").click()
    confirm(lab, "Cancel")
    assert lab.server.cluster("digits")["phase"] == "idle"
    sidebar.get_by_role("button", name="Stop digits").click()
    confirm(lab, "Stop")
    expect(digits).to_contain_text(re.compile("Ended.*The workers were stopped."))
    expect(status).to_be_hidden()


def test_the_form_keeps_what_the_user_wrote(sidebar, lab):
    dialog = lab.page.locator(".jp-Dialog")
    written = "%%writefile a.py\n%hvd start -n 9"
    timed = "%%time\nif n:\n    %hvd start -n {n} \\\n      -H a:2  # Ada's hosts\nprint(n)"
    lab.open_notebook("written.ipynb", written, timed)
    lab.command("hvdnb:start")
    expect(dialog.get_by_label("--workers")).to_have_value("{n}")
    expect(dialog.get_by_label("--hosts")).to_have_value("a:2")
    dialog.get_by_label("--name").fill("b")
    confirm(lab, "Replace")
    expect(lab.cell(1)).to_contain_text("--name b")
    timed = timed.replace("a:2", "a:2 --name b").replace("%hvd", "%load_ext hvdnb\n    %hvd")
    assert lab.sources() == [written, timed]


@pytest.mark.long
def test_each_notebook_keeps_and_commands_its_own_workers(sidebar, lab):
    page, dialog = lab.page, lab.page.locator(".jp-Dialog")
    ada, bob = row(sidebar, "ada"), row(sidebar, "bob")
    start = "%hvd start --name ada --framework none -n 1"
    lab.open_notebook("a.ipynb", "%load_ext hvdnb", start)
    lab.command("hvdnb:start")
    confirm(lab, "Replace and Run")
    expect(lab.await_cell(1)).to_contain_text("ada: 1 worker")
    lab.run("%%hvd\nkept = 'still here'")

    # Other options are asked about. Equal ones are not, and keep the workers.
    lab.command("hvdnb:start")
    dialog.get_by_label("--workers").fill("2")
    confirm(lab, "Replace and Run")
    expect(dialog).to_contain_text("no variables until you run %hvd recover")
    confirm(lab, "Back")
    expect(dialog.get_by_label("--workers")).to_have_value("2")
    dialog.get_by_label("--workers").fill("1")
    confirm(lab, "Replace and Run")
    expect(lab.cell(1).locator(".jp-InputPrompt")).to_have_text("[3]:")
    assert lab.sources()[:2] == ["%load_ext hvdnb", start]
    expect(lab.run("%%hvd\nprint(kept)")).to_contain_text("still here")
    lab.command("hvdnb:start")
    dialog.get_by_text("More options").click()
    dialog.get_by_label("--env").fill("NEW=yes")
    confirm(lab, "Replace and Run")
    confirm(lab, "Replace Workers")
    expect(lab.await_cell(1)).to_contain_text("Stopping ada")

    lab.open_notebook("b.ipynb")
    lab.run("%load_ext hvdnb\n%hvd start -n 1 --framework none --name bob")
    lab.start_cell(lab.add_cell("%%hvd\nimport time; time.sleep(300)"))
    expect(bob).to_contain_text("Busy")
    bobs_id = lab.server.cluster("bob")["id"]

    lab.command("docmanager:open", path="a.ipynb")
    expect(page).to_have_title(re.compile(r"a\.ipynb"))
    lab.run("%%hvd\nimport os; os.kill(os.getpid(), 9)")
    toast = page.locator(".jp-toast-message").filter(has_text="ada of a.ipynb has failed.")
    expect(toast).to_be_visible()
    expect(ada).to_contain_text("Failed")
    expect(ada.get_by_role("button", name="Restart ada")).to_be_enabled()
    lab.screenshot("failed")
    bob.click()
    assert not page.evaluate("jupyterapp.commands.isEnabled('hvdnb:interrupt')")
    lab.command("hvdnb:interrupt")
    lab.command("hvdnb:restart")
    expect(ada).to_contain_text("Idle", timeout=SLOW_MS)
    expect(toast).to_have_count(0)
    expect(lab.run("%%hvd\nimport os; print('new:', os.environ['NEW'])")).to_contain_text(
        "new: yes"
    )
    assert [lab.server.cluster("bob")[key] for key in ("id", "phase")] == [bobs_id, "busy"]

    # The restart's request reaches the kernel after the stop.
    waits = "import time\nwhile not os.path.exists('go'): time.sleep(0.05)"
    lab.start_cell(lab.add_cell(f"import os\n{waits}"))
    lab.start_cell(lab.add_cell("%hvd stop"))
    ada.get_by_role("button", name="Restart ada").click()
    confirm(lab, "Restart")
    expect(ada).to_contain_text("Restarting")
    (lab.server.root / "go").touch()
    expect(sidebar).to_contain_text("so none were started")
    assert lab.server.cluster("ada")["phase"] == "ended"
    lab.end_kernels()
    expect(sidebar).to_contain_text("No workers are running.")
    page.get_by_title("Hide notification").click()
    expect(page.locator(".jp-toast-message")).to_have_count(0)


def test_large_and_waiting_clusters_fit_a_narrow_window_in_both_themes(sidebar, lab, stage):
    page = lab.page
    stage.add("late", ended=f"Rank 3 died. {MARKUP}")
    stage.add("far", host="login2", **gpu_nodes(1))
    stage.add(
        "queued-" + "x" * 50,
        job="Slurm job 7",
        stage="Slurm job 7 is PENDING (Priority)",
        is_queued=True,
    )
    stage.add("large", job="Slurm job 8", ends_at=time.time() + 5430, **gpu_nodes(32))
    expect(row(sidebar, "large")).to_contain_text(re.compile(r"256 workers.*1 h \d+ min left"))
    expect(row(sidebar, "queued")).to_contain_text("PENDING (Priority)")
    expect(row(sidebar, "late")).to_contain_text(MARKUP)
    expect(page.locator(".jp-toast-message")).to_contain_text(MARKUP)
    page.get_by_title("Hide notification").click()
    expect(row(sidebar, "far").get_by_role("button")).to_have_count(0)

    row(sidebar, "queued").click()
    expect(sidebar).to_contain_text("Waiting for the hosts.")
    page.locator(".hvdnb-status").press("Enter")
    expect(row(sidebar, "queued").get_by_role("radio")).to_be_focused()
    page.keyboard.press("ArrowDown")
    expect(sidebar.locator(".hvdnb-host")).to_have_count(32)
    sidebar.get_by_role("button", name="gpu001").press("Enter")
    expect(sidebar.get_by_role("meter", name="Rank 15")).to_be_attached()

    lab.screenshot("large-light")
    lab.set_theme("Dark")
    lab.screenshot("large-dark")
    page.set_viewport_size({"width": 560, "height": 700})
    overflows = "bodies => bodies.filter(body => body.scrollWidth > body.clientWidth).length"
    assert sidebar.locator(".hvdnb-section-body").evaluate_all(overflows) == 0
    lab.screenshot("narrow-dark")
    lab.command("hvdnb:start")
    expect(page.get_by_role("button", name=re.compile("and Run"))).to_be_in_viewport(ratio=1)
    lab.screenshot("narrow-form-dark")
    confirm(lab, "Cancel")  # A key can come before the dialog has the focus.
    expect(page.locator(".jp-Dialog")).to_have_count(0)
    page.set_viewport_size({"width": 1280, "height": 800})
    lab.set_theme("Light")


@pytest.mark.long
def test_after_a_reload_the_row_has_the_progress_the_result_and_the_way_back(sidebar, lab):
    loop = """%%hvd
import os, time
for step in hvdnb.progress(range(10**6)):
    time.sleep(0.01)
    if os.path.exists("enough"): raise KeyError("late")
    if os.path.exists("done"): break
print("answer", 6 * 7)"""
    lab.open_notebook(
        "reloaded/mine.ipynb", "%load_ext hvdnb\n%hvd start -n 2 --framework none --keep", loop
    )
    lab.start_cell(0)
    name = re.search(r"hvd-\w{6}", lab.await_cell(0).inner_text())[0]
    entry = row(sidebar, name)
    try:
        lab.reload()  # The last save is before the loop's widget exists.
        lab.command("hvdnb:show")
        for flag, ending, result in (
            ("done", "finished", "answer 42"),
            ("enough", "failed", "KeyError: 'late'"),
        ):
            lab.page.wait_for_function("jupyterapp.shell.currentWidget?.sessionContext?.isReady")
            lab.start_cell(lab.sources().index(loop))  # "Show result" adds a cell.
            expect(entry).to_contain_text("Busy", timeout=SLOW_MS)
            lab.reload(saves=False)
            lab.command("hvdnb:show")
            expect(entry).to_contain_text(re.compile(r"step \d+/1000000"), timeout=SLOW_MS)
            stop = entry.get_by_label(f"Interrupt {name}")
            expect(stop).to_have_attribute("aria-disabled", "false")

            notebook = lab.page.get_by_role("tabpanel", name="mine.ipynb")
            (lab.server.root / "reloaded" / flag).touch()
            expect(entry).to_contain_text(f"The last cell has {ending}.", timeout=SLOW_MS)
            (lab.server.root / "reloaded" / flag).unlink()
            entry.get_by_role("button", name="Show result").click()
            expect(notebook).to_contain_text(result, timeout=SLOW_MS)

        lab.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(entry).to_contain_text("detached", timeout=SLOW_MS)
        entry.get_by_role("button", name="Attach").click()
        expect(entry).not_to_contain_text("detached", timeout=SLOW_MS)
    finally:
        for cluster in lab.server.request("GET", "hvdnb/clusters").json["clusters"]:
            if cluster["name"] == name:
                lab.server.request("POST", f"hvdnb/clusters/{cluster['id']}/stop")
