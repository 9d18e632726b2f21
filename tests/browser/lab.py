"""A page of a real JupyterLab in Chromium."""

import json
import os
import re
from pathlib import Path

import nbformat
from lab_server import Server
from playwright.sync_api import expect
from support import eventually

# Starting workers loads TensorFlow, on a machine that other tests keep busy.
SLOW_MS = 90_000
SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    # Otherwise cells outside the window are not in the page.
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
}


def start_lab_server(folder, *options):
    for plugin, values in SETTINGS.items():
        path = folder / "settings" / f"{plugin.replace(':', '/')}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    return Server(
        folder,
        "jupyterlab",
        f"--LabApp.user_settings_dir={folder / 'settings'}",
        f"--LabApp.workspaces_dir={folder / 'workspaces'}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        *options,
    )


class Lab:
    """Cells are counted from 0, in the notebook that is in front."""

    def __init__(self, server, page):
        self.server, self.page = server, page
        # Uncaught exceptions of the page's scripts.
        self.errors = []
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        # A reload asks whether to leave.
        page.on("dialog", lambda dialog: dialog.accept())
        # With ?reset in the address instead, a reload would also forget the layout.
        server.request("DELETE", "lab/api/workspaces/default")
        page.goto(f"{server.url}lab?token={server.token}")
        self._await_restoration()

    def command(self, name, **arguments):
        """Does not wait for the command to end, so it may open a dialog or run a long cell."""
        script = "([name, args]) => { jupyterapp.commands.execute(name, args); }"
        self.page.evaluate(script, [name, arguments])

    def open_notebook(self, path, *sources):
        """Writes a notebook with these cells, opens it and waits for its kernel."""
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        cells = [nbformat.v4.new_code_cell(source) for source in sources or [""]]
        file = self.server.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), file)
        self.command("docmanager:open", path=path)
        self.page.wait_for_function(
            """path => {
                const context = jupyterapp.shell.currentWidget?.context;
                return context?.path === path && context.sessionContext.kernelDisplayStatus === 'idle';
            }""",
            arg=path,
            timeout=SLOW_MS,
        )

    def cell(self, index):
        panel = self.page.evaluate("jupyterapp.shell.currentWidget.id")
        return self.page.locator(f'[id="{panel}"] .jp-Cell').nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-Cell-outputArea")

    def sources(self):
        return self.page.evaluate(
            "[...jupyterapp.shell.currentWidget.model.cells].map(c => c.sharedModel.getSource())"
        )

    def add_cell(self, source):
        """Returns the index of the new, last cell."""
        return self.page.evaluate(
            """source => {
                const notebook = jupyterapp.shell.currentWidget.model.sharedModel;
                notebook.addCell({cell_type: 'code', source, metadata: {trusted: true}});
                return notebook.cells.length - 1;
            }""",
            source,
        )

    def start_cell(self, index):
        self.page.evaluate(
            """index => {
                const notebook = jupyterapp.shell.currentWidget.content;
                notebook.deselectAll();
                notebook.activeCellIndex = index;
                notebook.widgets[index].model.executionCount = null;
                jupyterapp.commands.execute('notebook:run-cell');
            }""",
            index,
        )

    def await_cell(self, index):
        """Returns the cell's output area."""
        prompt = self.cell(index).locator(".jp-InputPrompt")
        expect(prompt).to_have_text(re.compile(r"\[\d+\]"), timeout=SLOW_MS)
        return self.output(index)

    def answer(self, index, line, shown):
        """Types a line into the cell's input box, and waits for the text that follows."""
        box = self.output(index).locator("input.jp-Stdin-input")
        expect(box).to_have_count(1)  # The last one stays for a moment.
        box.fill(line)
        box.press("Enter")
        expect(self.output(index)).to_contain_text(shown)

    def run(self, source):
        """Adds a cell and runs it to its end. Returns its output area."""
        index = self.add_cell(source)
        self.start_cell(index)
        return self.await_cell(index)

    def reload(self, saves=True):
        """Saves first, and waits until the workspace on the server names the open notebook."""
        path = self.page.evaluate(
            """async saves => {
                const context = jupyterapp.shell.currentWidget.context;
                if (saves) await context.save();
                return context.path;
            }""",
            saves,
        )
        current = f'"current": "notebook:{path}"'
        assert eventually(lambda: current in json.dumps(self._workspace()), 10)
        self.page.reload()
        self._await_restoration()

    def set_theme(self, name):
        """`name` is Light or Dark."""
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        body = self.page.locator("body")
        expect(body).to_have_attribute("data-jp-theme-name", f"JupyterLab {name}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def screenshot(self, name, part=None):
        """Saves the page, or a locator's part of it, if HVDNB_SCREENSHOTS names a folder."""
        if folder := os.environ.get("HVDNB_SCREENSHOTS"):
            (part or self.page).screenshot(path=Path(folder) / f"{name}.png")

    def end_kernels(self):
        self.page.evaluate("() => jupyterapp.serviceManager.sessions.shutdownAll()")

    def _workspace(self):
        return self.server.request("GET", "lab/api/workspaces/default").json

    def _await_restoration(self):
        self.page.wait_for_function("window.jupyterapp", timeout=SLOW_MS)
        self.page.evaluate("async () => { await jupyterapp.restored; }")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0, timeout=SLOW_MS)
