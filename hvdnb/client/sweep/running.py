"""`Cluster.sweep` and `%%hvd --sweep`"""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hvdnb.client.cell import Cell
from hvdnb.client.runner import Runner
from hvdnb.client.session import Session
from hvdnb.client.sweep.job import SweepJob
from hvdnb.client.sweep.search import Search, choose_search
from hvdnb.client.sweep.table import failure_of_all
from hvdnb.client.sweep.trial import TrialRecord
from hvdnb.config.values import count_of, name_ranks, parse_count
from hvdnb.errors import CellError, ClusterError, Interrupted, UsageError
from hvdnb.protocol.requests import BeginSweep


def sweep_function(
    session: Session, function: Any, trials: Any, per_trial: int, n_trials: int | None
) -> list[TrialRecord]:
    if not callable(function):
        raise UsageError("sweep() takes a function first, and then the trials.")
    with session.turn() as runner:
        search = choose_search(trials, n_trials, runner.same_keras)
        _check_arguments(function, search)
        groups = _groups(session.size, per_trial)
        runner.submit(BeginSweep, range(session.size), runner.upload(0, {"the function": function}))
        session.follow()
        cell = Cell(_source_of(function), "sweep", per_trial=len(groups[0]))
        job = runner.submit_sweep(search, groups, cell)
        try:
            session.follow()
        except (Interrupted, ClusterError) as error:  # Raising would lose the finished trials.
            print(f"hvdnb: {error}\nThe finished trials are returned.", file=sys.stderr)
    if error_of_search := job.search_error:
        print(f"hvdnb: the study ended the sweep: {error_of_search!r}", file=sys.stderr)
    _rebuild_results(job)
    return [trial.as_record() for trial in job.trials]


def sweep_cell(session: Session, cell: Cell) -> None:
    groups = _groups(session.size, cell.per_trial)
    search = choose_search(cell.sweep, None, session.started().same_keras)
    if cell.inputs:
        session.push(cell.inputs, None)
    with session.turn() as runner:
        _begin_cell(runner, cell)
        session.follow()
        job = runner.submit_sweep(search, groups, cell)
        job.when_over = lambda: _deliver(job, cell)
        session.after_job = lambda _: _raise_if_all_failed(job)
        if cell.background:
            session.make_view().show_background(job)
        else:
            session.wait()


def _begin_cell(runner: Runner, cell: Cell) -> None:
    ranks = range(runner.connection.size)
    names = {"outputs": cell.outputs, "swept": list(cell.sweep)}
    runner.submit(BeginSweep, ranks, None, None, source=cell.source, name=cell.name, **names)


def _deliver(job: SweepJob, cell: Cell) -> None:
    _rebuild_results(job)
    results = [trial.result or {} for trial in job.trials]
    cell.deliver({name: [result.get(name) for result in results] for name in cell.outputs})


def _rebuild_results(job: SweepJob) -> None:
    for trial in [trial for trial in job.trials if trial.parts]:
        job.rebuild(trial)
    for entry in job.take_output():
        print(entry.label(job.ranks) + entry.text, file=sys.stderr)


def _raise_if_all_failed(job: SweepJob) -> None:
    if failure := failure_of_all(job.trials):
        raise CellError(failure, job.trials[0].report.ranks)


def _groups(size: int, per_trial: int) -> list[list[int]]:
    """Of neighbouring ranks, which share a host where they can."""
    per_trial = parse_count(per_trial)
    if per_trial > size:
        raise UsageError(
            f"A trial cannot have {per_trial} ranks, since the cluster has "
            f"{count_of(size, 'worker')}. Choose fewer, or use %hvd resize."
        )
    used = size - size % per_trial
    if used < size:
        idle = name_ranks(range(used, size))
        print(f"hvdnb: groups of {per_trial} leave {idle} without work.", file=sys.stderr)
    return [list(range(first, first + per_trial)) for first in range(0, used, per_trial)]


def _check_arguments(function: Callable[..., Any], search: Search) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions have none.
        return
    for trial in search.trials:
        try:
            signature.bind(**trial.params)
        except TypeError as error:
            raise UsageError(
                f"The function cannot take the parameters of trial {trial.number}: {error}. "
                f"Give it these as arguments: {', '.join(trial.params)}."
            ) from None


def _source_of(function: Any) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(function)
    return getattr(function, "__name__", "a function")
