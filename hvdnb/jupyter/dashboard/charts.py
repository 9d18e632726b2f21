"""The charts of a training run and of a scaling study."""

from hvdnb.client.scaling import Study
from hvdnb.client.tasks import Task
from hvdnb.jupyter.dashboard.plot import BLUE, GREY, ORANGE, Series, plot, ticks


def charts(task: Task, as_images: bool) -> str:
    curves = task.curves
    names = sorted(dict.fromkeys(n.removeprefix("val_") for n in curves), key=lambda n: n != "loss")
    drawn = []
    for name in names:
        training, validation = (
            curves[n].points if n in curves else [] for n in (name, f"val_{name}")
        )
        series = Series("training", training, BLUE), Series("validation", validation, ORANGE, True)
        end = _axis_end(task, max(x for x, _ in (*training, *validation)))
        drawn.append(plot(name, series, "epoch" if task.counts_epochs else "step", end, as_images))
    return " ".join(drawn)


def _axis_end(task: Task, reached: float) -> float:
    """It grows in rare leaps, so the curve neither slides nor is squeezed into a corner."""
    if task.lead.done:
        return reached or 1
    end = ticks(0, 1.3 * max(reached, 1 if task.counts_epochs else 10), smallest=1)[-1]
    return task.lead.epochs if task.counts_epochs and task.lead.epochs <= max(end, 20) else end


def scaling_charts(study: Study) -> str:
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
        drawn.append(plot(title, series, "workers", end, as_image=True, from_zero=True))
    return " ".join(drawn)
