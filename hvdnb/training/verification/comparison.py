"""Compares the two runs of one part, and tells a real difference from rounding."""

import random
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from hvdnb.internals.keras import all_layers
from hvdnb.training.data.arrays import Batch
from hvdnb.training.gradients.optimizers import optimizers_of, reducer_of
from hvdnb.training.model_state import replicas
from hvdnb.training.verification import causes, samples, suspects
from hvdnb.training.verification.isolation import OwnCollective, isolated
from hvdnb.training.verification.report import Measurement, Part, Result
from hvdnb.training.verification.runs import (
    GRADIENTS,
    LABEL_END,
    STATE,
    WEIGHTS,
    Outcome,
    TrialRunner,
)
from hvdnb.training.verification.samples import Sample
from hvdnb.worker import exchange

# As fractions of a quantity's size, for float32. A weight counts by how far the steps moved it.
_TOLERANCE, _LOOSER = 1e-5, {GRADIENTS: 1e-4, WEIGHTS: 1e-3, STATE: 1e-3}
_NEGLIGIBLE = 1e-6
# A little more than rounding moves a number: in float32, in a GPU's TF32, and in 16 bits.
_JITTER, _TF32_JITTER, _HALF_JITTER = 2e-6, 1e-3, 1e-2


class _Obstacle(Exception):
    """Why a part cannot be compared. Raised on all ranks alike."""


def compare(
    model: Any,
    part: Part,
    own: list[Batch],
    last_step: list[int] | None,
    class_weight: dict[int, float] | None = None,
) -> Result:
    """A collective. `own` are this rank's first batches. The result is the same on every rank."""
    try:
        with isolated(model) as isolation:
            return _compare(TrialRunner(model, isolation, class_weight), part, own, last_step)
    except _Obstacle as obstacle:
        return Result(part, obstacle=str(obstacle))


def _compare(
    runner: TrialRunner, part: Part, own: list[Batch], last_step: list[int] | None
) -> Result:
    model = runner.model
    reducers = filter(None, map(reducer_of, optimizers_of(model)))
    if part == Part.TRAINING and not all(reducer.only_averages for reducer in reducers):
        raise _Obstacle("its optimizer is set to do more than average the gradients")
    if not all(exchange.gather(all(map(samples.has_only_rows, own)))):
        raise _Obstacle("its batches hold arrays that are not one for each row")
    sample = _sample_that_runs(runner, part, own, last_step)
    for optimizer in optimizers_of(model):
        runner.isolation.watch(optimizer)
    replicas.broadcast_model(model)  # The first run may have built it.
    try:
        measurements = _measure(runner, part, sample, sample.joined())
    except _Obstacle:
        if not suspects.carries_state(model):
            raise
        # Its state has a row for each row of one batch, so one process takes them in a row.
        measurements = _measure(runner, part, sample, sample.one_by_one())
    result = Result(part, measurements)
    if not result.differences:
        return result
    mixes_rows = part == Part.PREDICTION or _forward_pass_differs(runner, sample)
    return causes.explain(model, result, mixes_rows)


def _attempt(run: Callable[[], Outcome]) -> Outcome:
    """A collective, for a run that talks to no other rank and may fail."""
    outcome, failure = {}, None
    try:
        outcome = run()
    except Exception as error:
        failure = _describe(error)
    if failures := list(filter(None, exchange.gather(failure))):
        raise _Obstacle(failures[0])
    return outcome


def _describe(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OwnCollective):
            return "the model calls Horovod itself"
        cause = cause.__cause__ or cause.__context__
    lines = [line.strip() for line in re.sub(r"\x1b\[\d+m", "", str(error)).splitlines()]
    reason = next((line for line in lines if line and not line.startswith("Exception enc")), "")
    return f"it raised {type(error).__name__} ({reason[:160]})"


def _sample_that_runs(
    runner: TrialRunner, part: Part, own: list[Batch], last_step: list[int] | None
) -> Sample:
    """Each rank tries it alone first, with real random draws, since that may build the model.
    A failure among collectives would leave the other ranks waiting."""

    def tried(is_cut: bool) -> Sample:
        sample = samples.gather(own, last_step, is_cut)
        _attempt(lambda: runner.alone(part, sample.one_by_one()[:1], is_neutral=False))
        return sample

    try:
        return tried(is_cut=not suspects.carries_state(runner.model))
    except _Obstacle:  # The model may be written for one batch size.
        return tried(is_cut=False)


def _forward_pass_differs(runner: TrialRunner, sample: Sample) -> bool:
    try:
        _attempt(lambda: runner.alone(Part.PREDICTION, sample.one_by_one()[:1]))
        measured = _measure(runner, Part.PREDICTION, sample, sample.joined())
    except _Obstacle:
        return False
    return any(each.differs for each in measured)


def _measure(
    runner: TrialRunner, part: Part, sample: Sample, batches: list[Batch]
) -> list[Measurement]:
    jitter = _jitter(runner.model)
    expected = _attempt(lambda: runner.alone(part, batches))
    found = runner.distributed(part, sample)
    measurements = exchange.broadcast(_measurements(found, expected, [], jitter))
    if not any(each.differs for each in measurements):
        return measurements
    # Rounding can tip a ReLU or an argmax, and NumPy may draw at random. What one process does to
    # itself when its weights are moved a little either way is no difference.
    shaken: list[Outcome] = []
    for amount in (jitter, -jitter):
        random.seed(len(shaken))
        np.random.seed(len(shaken))
        shaken.append(_attempt(partial(runner.alone, part, batches, amount)))
    return exchange.broadcast(_measurements(found, expected, shaken, jitter))


def _jitter(model: Any) -> float:
    types = {getattr(layer, "compute_dtype", None) for layer in all_layers(model)}
    reducers = filter(None, map(reducer_of, optimizers_of(model)))
    if types & {"float16", "bfloat16"} or any(reducer.compresses for reducer in reducers):
        return _HALF_JITTER
    return _TF32_JITTER if tf.config.get_visible_devices("GPU") else _JITTER


def _gap(found: np.ndarray | None, expected: np.ndarray) -> np.ndarray:
    if found is None or found.shape != expected.shape:
        return np.array([np.inf])
    is_same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    return np.where(is_same, 0, np.nan_to_num(np.abs(found - expected), nan=np.inf))


def _norm(arrays: Any) -> float:
    return float(np.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays)))


def _measurements(
    found: Outcome, expected: Outcome, shaken: list[Outcome], jitter: float
) -> list[Measurement]:
    measurements = {}
    for name, reference in expected.items():
        gaps = {key: _gap(found.get(name, {}).get(key), array) for key, array in reference.items()}
        largest = {key: float(gap.max(initial=0)) for key, gap in gaps.items()}
        worst = max(largest, key=lambda key: largest[key])
        size = _norm(array[np.isfinite(array)] for array in reference.values())
        noise = max(
            (_norm(_gap(run[name].get(k), v) for k, v in reference.items()) for run in shaken),
            default=0.0,
        )
        tolerance = max(_LOOSER.get(name, _TOLERANCE), 2 * jitter)
        distance = _norm(gaps.values())
        differs = largest[worst] > _NEGLIGIBLE and distance > max(tolerance * size, 3 * noise)
        detail = f"most in {worst.partition(LABEL_END)[0]}" if worst else ""
        if not worst and reference[""].size == 1 and name in found:
            detail = f"{found[name][''][0]:.6g} for {reference[''][0]:.6g}"
        ratio = _norm(found.get(name, {}).values()) / size if size else 1.0
        relative = distance / size if size else distance
        measurements[name] = Measurement(name, largest[worst], relative, differs, detail, ratio)
    if GRADIENTS in measurements and WEIGHTS in measurements:
        moved = max(np.abs(change).max(initial=0) for change in expected[WEIGHTS].values())
        if measurements[WEIGHTS].difference < _NEGLIGIBLE < moved / 100:
            # Adam and its kin make the same step of gradients of any scale.
            measurements[GRADIENTS] = replace(measurements[GRADIENTS], differs=False)
    return list(measurements.values())
