"""From a notebook to the text of a job."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdnb.batch import indexed_job, kubeflow, pods, sbatch
from hvdnb.batch.cells import read_notebook
from hvdnb.batch.resources import Resources, size_notes
from hvdnb.batch.script import write_script
from hvdnb.batch.steps import ScriptStep, Translation, refuse
from hvdnb.config.arguments import start_options
from hvdnb.config.spec import OPTIONS
from hvdnb.config.values import parse_indices
from hvdnb.errors import UsageError

LAUNCHERS = {
    "script": None,
    "sbatch": "slurm",
    "job": "kubernetes",
    "mpijob": "kubernetes",
    "tfjob": "kubernetes",
}


def export(
    notebook: Path, target: str, options: Mapping[str, Any], max_restarts: int = 0
) -> tuple[str, list[str]]:
    """The job, and notes on what differs from the notebook."""
    translation = Translation(read_notebook(notebook))
    line = start_options(translation.start.arguments)
    resources = Resources.of(line, options, notebook.absolute().parent, LAUNCHERS[target])
    resources.spec.check_environment()
    _check_ranks(translation.steps, resources.spec.workers)
    notes = translation.notes + size_notes(line, options)
    if names := ", ".join(resources.spec.environment):
        notes.append(f"the job holds the values of {names}. For a secret, write --env NAME alone.")
    if resources.dropped:
        notes.append(f"left out of the start line: {', '.join(resources.dropped)}.")

    def script(names: Any) -> str:
        start = replace(translation.start, magic=resources.start_line(names))
        return write_script([start if s is translation.start else s for s in translation.steps])

    name = _job_name(resources.spec.name or notebook.stem)
    if target == "script":
        if max_restarts:
            raise UsageError("A script cannot restart itself. Give --max-restarts to `hvdnb run`.")
        return script(OPTIONS), notes
    if target == "sbatch":
        text = script(sbatch.START_OPTIONS)
        notes += sbatch.override_notes(resources.spec)
        return sbatch.write_sbatch(text, resources, name, max_restarts), notes
    resources = pods.with_threads(resources)
    if resources.spec.sync:
        notes.append("--sync is left out. Put those files into the image, or on a --volume.")
    if target == "job":
        notes.append("the file holds the key to the job's workers. Keep it to yourself.")
        text = script(indexed_job.START_OPTIONS)
        return indexed_job.write_job(text, resources, name, max_restarts), notes
    if target == "tfjob" and resources.spec.strategy == "tf":
        kubeflow.refuse_horovod(translation.steps)
    write = kubeflow.write_tfjob if target == "tfjob" else kubeflow.write_mpijob
    return write(script(pods.START_OPTIONS), resources, name, max_restarts), notes


def _check_ranks(steps: Sequence[ScriptStep], size: int | None) -> None:
    problems = []
    for step in steps:
        if size and step.command in ("workers", "pull"):
            arguments = step.arguments
            ranks = [arguments.rank] if step.command == "pull" else arguments.ranks
            if ranks and (last := parse_indices(ranks)[-1]) >= size:
                problems.append((step.cell, f"There is no rank {last} among {size}. Raise -n."))
    refuse(problems)


def _job_name(text: str) -> str:
    """A DNS label, with room for what the operators append."""
    name = re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")
    return (name if name[:1].isalpha() else f"job-{name}")[:40].rstrip("-")
