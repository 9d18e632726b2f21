"""Draws the journal's fits and loops with the dashboard's charts."""

from collections.abc import Sequence
from html import escape

from hvdnb.client.tasks import Curve, Task
from hvdnb.journal.run import TaskResult
from hvdnb.jupyter.dashboard.charts import training_picture
from hvdnb.jupyter.dashboard.picture import Picture
from hvdnb.protocol.events import Progress

# The charts ask a task's last report only whether their axes will still grow.
_OVER = Progress(
    task=0,
    title="",
    epoch=0,
    epochs=0,
    step=0,
    steps=None,
    total_steps=0,
    seconds=0.0,
    samples_per_second=None,
    step_seconds=None,
    waiting=0.0,
    metrics={},
    ends_epoch=False,
    done=True,
)


def as_html(results: Sequence[TaskResult]) -> str:
    parts = "".join(
        f'<div style="line-height:22px;white-space:pre-wrap">{escape(result.summary)}</div>'
        for result in results
    )
    # Without these classes MathJax would typeset a name that has dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="font-size:13px">{parts}</div>'


def as_picture(results: Sequence[TaskResult]) -> Picture | None:
    return training_picture([(result.title, _as_task(result)) for result in results])


def _as_task(result: TaskResult) -> Task:
    task = Task(0, _OVER)
    task.add(0, _OVER)
    task.counts_epochs = result.axis == "epoch"
    task.curves = {name: Curve(points) for name, points in result.curves.items()}
    return task
