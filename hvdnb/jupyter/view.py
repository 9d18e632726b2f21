"""Shows a job in a notebook: text, the workers' displays, and the dashboard."""

import threading
from typing import Any

import ipywidgets
from IPython.display import clear_output, display, publish_display_data

from hvdnb.client.job import Job
from hvdnb.client.sweep.table import trial_table
from hvdnb.client.view import TextView, describe_task
from hvdnb.config.values import format_table
from hvdnb.jupyter.busy_kernel import answer_browser
from hvdnb.jupyter.dashboard import markup, trials
from hvdnb.jupyter.dashboard.charts import training_picture
from hvdnb.jupyter.dashboard.picture import Picture
from hvdnb.jupyter.dashboard.widget import Dashboard

_BACKGROUND_SECONDS = 0.25


class NotebookView(TextView):
    """Shows a job in a notebook, with displays and a live widget."""

    def __init__(self) -> None:
        super().__init__()
        self._setup: ipywidgets.HTML | None = None
        self._dashboard: Dashboard | None = None
        self._place: Any = None

    def show_setup(self, stage: str, fraction: float | None) -> None:
        html = markup.stage(stage, fraction)
        answer_browser(None)
        if self._setup:
            self._setup.value = html
        else:
            self._setup = ipywidgets.HTML(html)
            self._place = display(self._setup, display_id=True)

    def end_setup(self) -> None:
        if widget := self._setup:
            self._freeze("", "")
            self._setup = None
            for part in (widget.layout, widget.style, widget):
                part.close()

    def show_progress(self, job: Job, final: bool) -> None:
        if final:
            self._leave_summary(job)
            if picture := _picture(job):
                display(picture)
            return
        answer_browser(self._dashboard.model_id if self._dashboard else None)
        if self._dashboard or job.tasks or job.trials or job.waited_for:
            self._show_dashboard(job, is_background=False).update()

    def show_background(self, job: Job) -> None:
        def follow() -> None:
            while not job.done.wait(_BACKGROUND_SECONDS):
                dashboard.update()
            if picture := _picture(job):
                curves_place.update(picture)
            self._leave_summary(
                job, "The cell has ended; %hvd wait shows its output and any error."
            )

        dashboard = self._show_dashboard(job, is_background=True)
        # A new output would go to whichever cell runs by then.
        curves_place: Any = display({"text/plain": ""}, raw=True, display_id=True)
        threading.Thread(target=follow, name="hvdnb-background", daemon=True).start()

    def show_display(self, label: str, kind: str, content: dict[str, Any]) -> None:
        if kind == "clear_output":
            self._place = None
            clear_output(content["wait"])
            return
        data = content["data"]
        if label and kind == "display":
            if set(data) == {"text/plain"}:
                data = {"text/plain": label + data["text/plain"]}
            else:
                print(label.strip(), flush=True)
        options = {"update": True} if kind == "update" else {}
        publish_display_data(data, content["metadata"], transient=content["transient"], **options)

    def _show_dashboard(self, job: Job, is_background: bool) -> Dashboard:
        self._dashboard = self._dashboard or Dashboard(job, is_background)
        self._place = self._place or display(self._dashboard, display_id=True)
        return self._dashboard

    def _leave_summary(self, job: Job, remark: str = "") -> None:
        usage = self._dashboard.usage if self._dashboard else {}
        lines = [*map(describe_task, job.tasks.values()), remark]
        if job.trials:
            lines.insert(0, format_table(trial_table(job.trials)))
        self._freeze(markup.summary(job, usage) + remark, "\n".join(filter(None, lines)))
        if self._dashboard:
            self._dashboard.retire()

    def _freeze(self, html: str, text: str) -> None:
        """Puts plain HTML in the widget's place, which needs no kernel and no saved state."""
        bundle = {"text/html": html, "text/plain": text} if html else {"text/plain": ""}
        if place := self._place:
            self._place = None
            place.update(bundle, raw=True)
        elif html:
            display(bundle, raw=True)


def _picture(job: Job) -> Picture | None:
    if job.trials:
        return trials.as_picture(job.trials)
    return training_picture([(task.lead.title, task) for task in job.tasks.values()])
