"""The charts of a training run and of a scaling study."""

from collections.abc import Sequence

from hvdnb.client.scaling import Study
from hvdnb.client.tasks import Task
from hvdnb.jupyter.dashboard.picture import Picture, Section
from hvdnb.jupyter.dashboard.plot import BLUE, GREY, ORANGE, Chart, Series, plot, ticks


def charts(task: Task) -> list[Chart]:
    curves = task.curves
    names = sorted(dict.fromkeys(n.removeprefix("val_") for n in curves), key=lambda n: n != "loss")
    drawn = []
    for name in names:
        training, validation = (
            curves[n].points if n in curves else [] for n in (name, f"val_{name}")
        )
        series = Series("training", training, BLUE), Series("validation", validation, ORANGE, True)
        end = _axis_end(task, max(x for x, _ in (*training, *validation)))
        drawn.append(plot(name, series, "epoch" if task.counts_epochs else "step", end))
    return drawn


def training_picture(tasks: Sequence[tuple[str, Task]]) -> Picture | None:
    """Takes the tasks with their titles. If several have curves, they are numbered in order."""
    curved = [(title, task) for title, task in tasks if task.curves]
    sections = []
    for number, (title, task) in enumerate(curved, start=1):
        heading = " ".join(f"{number}. {title}".split()) if len(curved) > 1 else ""
        sections.append(Section(heading, charts(task)))
    return Picture(sections) if sections else None


def _axis_end(task: Task, reached: float) -> float:
    """It grows in rare leaps, so the curve neither slides nor is squeezed into a corner."""
    if task.lead.done:
        return reached or 1
    end = ticks(0, 1.3 * max(reached, 1 if task.counts_epochs else 10), smallest=1)[-1]
    return task.lead.epochs if task.counts_epochs and task.lead.epochs <= max(end, 20) else end


def scaling_picture(study: Study) -> Picture:
    measures = {
        "samples/s" if study.counts_samples else "speed-up": (
            study.speed if study.counts_samples else study.speedup
        ),
        "efficiency, %": lambda run: 100 * study.efficiency(run),
    }
    drawn = []
    for title, measure in measures.items():
        measured = [(run.workers, measure(run)) for run in study.runs]
        ideal = [(run.workers, measure(run) / study.efficiency(run)) for run in study.runs]
        series = Series("ideal", ideal, GREY), Series("measured", measured, BLUE, True)
        end = study.runs[-1].workers
        drawn.append(plot(title, series, "workers", end, from_zero=True))
    return Picture([Section("", drawn)])
