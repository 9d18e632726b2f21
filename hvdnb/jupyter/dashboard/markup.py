"""A job as HTML. Styles are inline, so that a saved notebook looks the same with no style sheet.

A sanitised export drops the styles, and prints most tags as text, among them br, th and details.
So the text uses only div, span, b, pre, table, tr and td, and has spaces between its parts.
"""

from collections.abc import Mapping
from html import escape

from hvdnb.agent.usage import Usage
from hvdnb.client.diagnosis import group_ranks
from hvdnb.client.job import Job
from hvdnb.client.sweep.table import count_trials
from hvdnb.client.tasks import Task
from hvdnb.client.view import describe_position, describe_speed
from hvdnb.config.values import count_of, name_ranks
from hvdnb.jupyter.dashboard import trials
from hvdnb.jupyter.dashboard.charts import charts
from hvdnb.jupyter.dashboard.rows import worker_rows
from hvdnb.jupyter.dashboard.svg import as_svg
from hvdnb.protocol.events import MOST_METRICS

_BOX = "display:inline-block;vertical-align:middle;max-width:100%"
_ONE_LINE = "white-space:nowrap;overflow:hidden;text-overflow:ellipsis"
_TRACK = f"{_BOX};width:110px;height:8px;margin-right:8px;background-color:rgba(128,128,128,0.25)"
_CELL = f"padding:2px 16px 2px 0;text-align:left;background:none;max-width:14em;{_ONE_LINE}"
_HEAD_CELL = f"{_CELL};border-bottom:1px solid rgba(128,128,128,0.4)"
_OUTPUT = (
    "display:inline-block;vertical-align:top;max-width:100%;margin:4px 16px 0 0;font-size:12px"
)
_MARK_COLOUR = "#ef6c00"
_MOST_SAVED_OUTPUTS = 8


def bar(fraction: float | None, text: str) -> str:
    now = "" if fraction is None else f' aria-valuenow="{100 * fraction:.0f}"'
    fill = f"display:block;height:8px;width:{100 * (fraction or 0):.1f}%;background-color:#2196f3"
    return (
        f'<span role="progressbar" aria-label="{escape(text)}"{now} style="{_TRACK}">'
        f'<span style="{fill}"></span></span>{_label(text, 8)}'
    )


def stage(text: str, fraction: float | None) -> str:
    """What a start is doing."""
    value = "" if fraction is None else f' value="{fraction:.3f}"'
    return f'<progress{value} style="{_BOX};width:130px;margin-right:8px"></progress>{escape(text)}'


def _label(text: str, width: float, more: str = "") -> str:
    return f'<span style="{_BOX};min-width:{width}em;margin-right:8px;{more}">{escape(text)}</span>'


def _task(task: Task, is_running: bool) -> str:
    lead = task.lead
    *epoch, step = describe_position(lead)
    parts = (
        [bar(task.fraction if lead.epochs or not is_running else None, epoch[0])] if epoch else []
    )
    parts += [
        bar(task.epoch_fraction, step),
        _label(", ".join(describe_speed(task, is_running)), 14),
    ]
    if lead.data:
        parts.append(_label(lead.data, 0, "opacity:0.7"))
    values = (
        _label(f"{name} {value}", 0.55 * len(name) + 5) for name, value in lead.metrics.items()
    )
    line = " ".join(f'<span style="{_BOX}">{part}</span>' for part in parts)
    return (
        f'<div style="line-height:22px;margin-bottom:4px"><b>{_label(lead.title, 4.5)}</b> {line} '
        f"<div>{' '.join(values)}</div></div>"
    )


def _table(job: Job, task: Task, usage: Mapping[int, Usage]) -> str:
    slow = dict.fromkeys(task.stragglers(), "straggler")
    if not job.done.is_set():
        slow |= dict.fromkeys(job.waited_for, "waited for")
    header, rows = worker_rows([job.placements[rank] for rank in job.ranks], task, usage, slow)
    # A least width for each column keeps changing numbers from moving the others.
    widths = [2.5, 3, 3.5, *[4.5] * (len(header) - 4), 5.5]
    head = "".join(
        f'<td role="columnheader" style="{_HEAD_CELL};min-width:{width}em"><b>{name}</b></td>'
        for name, width in zip(header, widths, strict=True)
    )
    body = "".join(
        f'<tr style="background:none{f";color:{_MARK_COLOUR}" if row.is_marked else ""}">'
        + "".join(f'<td style="{_CELL}" title="{escape(c)}">{escape(c)}</td>' for c in row.cells)
        + "</tr>"
        for row in rows
    )
    return (
        '<div style="overflow-x:auto"><table style="margin:0;border-collapse:collapse;'
        f'table-layout:auto;font-size:12px"><tr style="background:none">{head}</tr>'
        f"{body}</table></div>"
    )


def body(job: Job, usage: Mapping[int, Usage], is_live: bool) -> str:
    if job.trials:
        return trials.as_html(job.trials, is_live)
    tasks = list(job.tasks.values())
    if not tasks:
        return ""
    # Once it is over, the longest task says most about the workers.
    timed = tasks[-1] if is_live else max(tasks, key=lambda task: task.lead.seconds)
    lines = ""
    if left_out := job.tasks_left_out:
        lines += f"<div>Not shown: {count_of(left_out, 'earlier task')} of this cell.</div>"
    for task in tasks:
        lines += _task(task, not job.done.is_set())
        if len(task.lead.metrics) == MOST_METRICS:
            lines += f"<div>Only the first {MOST_METRICS} values are shown.</div>"
        if is_live and task.curves:  # Afterwards they are an output of their own.
            lines += f"<div>{' '.join(map(as_svg, charts(task)))}</div>"
    return (
        # Without these classes MathJax would typeset a name that has dollar signs.
        '<div class="tex2jax_ignore mathjax_ignore" '
        f'style="font-size:13px;font-variant-numeric:tabular-nums">{lines}'
        f"{_table(job, timed, usage)}</div>"
    )


def headline(job: Job) -> str:
    """Plain text."""
    if job.done.is_set():
        if job.loss:
            return "The workers were lost"
        return "Stopped" if job.was_interrupted else "Failed" if job.failures else "Finished"
    if job.interrupts:
        return "Stopping…"
    if job.trials:
        return count_trials(job.trials)
    if job.questions:
        return f"Waiting for your answer to {name_ranks(job.questions)}"
    if job.waited_for:
        return f"Waiting for {name_ranks(job.waited_for)}"
    if slow := next((task.stragglers() for task in reversed(job.tasks.values())), None):
        return f"Running; the others wait for {name_ranks(slow)}"
    return f"Running on {count_of(len(job.ranks), 'worker')}"


def summary(job: Job, usage: Mapping[int, Usage]) -> str:
    if not (job.tasks or job.trials):
        return ""
    state = headline(job)
    parts = [] if state == "Finished" else [f"<div><b>{escape(state)}</b></div>"]
    parts.append(body(job, usage, is_live=False))
    # What all ranks said alike already stands in the cell's output.
    if len(outputs := group_ranks(job.transcripts())) > 1 and not job.trials:
        printed = [(text, ranks) for text, ranks in outputs.items() if text]
        parts += [
            f'<div style="{_OUTPUT}"><b>Output of {name_ranks(ranks)}</b>'
            f'<pre style="margin:0;max-height:4em;overflow:auto">{escape(text)}</pre></div>'
            for text, ranks in printed[:_MOST_SAVED_OUTPUTS]
        ]
        if others := sorted(rank for _, ranks in printed[_MOST_SAVED_OUTPUTS:] for rank in ranks):
            parts.append(f"<div>%hvd logs has the output of {name_ranks(others)}.</div>")
    return f"<div>{''.join(parts)}</div>"
