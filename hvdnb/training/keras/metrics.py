"""Metrics over all ranks' rows. Their state is summed: an average of AUCs is not the AUC."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from hvdnb.errors import UsageError
from hvdnb.training.data import arrays
from hvdnb.training.model_state.variable_snapshots import unchanged_variables
from hvdnb.worker import exchange
from hvdnb.worker.context import worker

State = list[np.ndarray]


def metric_variables(model: Any) -> list[Any]:
    variables = (variable for metric in model.metrics for variable in metric.variables)
    return list({id(variable): variable for variable in variables}.values())


def read_state(model: Any) -> State:
    return [np.asarray(variable.numpy()) for variable in metric_variables(model)]


def plain(logs: Mapping[str, Any]) -> dict[str, Any]:
    """As in Keras, a metric whose result is a dict gives each of its entries."""
    values: dict[str, Any] = {}
    for name, value in logs.items():
        if isinstance(value, Mapping):
            values |= plain(value)
        else:
            array = np.asarray(value)
            values[name] = array if array.ndim else array.item()
    return values


def _write_state(model: Any, state: State) -> None:
    for variable, value in zip(metric_variables(model), state, strict=True):
        variable.assign(np.asarray(value, tf.as_dtype(variable.dtype).as_numpy_dtype))


def _gained(model: Any) -> tuple[State, State]:
    """The state after a reset, and what has been added to it since."""
    state = read_state(model)
    model.reset_metrics()
    empty = read_state(model)
    _write_state(model, state)
    return empty, [np.subtract(a, b, dtype=np.float64) for a, b in zip(state, empty, strict=True)]


def custom_metrics(model: Any) -> list[Any]:
    """Metrics whose class, or a base of it, keeps state in a way that Keras did not write."""
    compiled = getattr(model, "_compile_metrics", None)
    given = [getattr(compiled, name, None) for name in ("_user_metrics", "_user_weighted_metrics")]
    return [
        metric
        for metric in tf.nest.flatten([list(model.metrics), given])
        if hasattr(metric, "update_state")
        and not type(metric).update_state.__module__.startswith(("keras.", "tf_keras."))
    ]


def check_additive(model: Any, batch: Any) -> None:
    """Refuses a metric whose state cannot be summed: seeing a batch again must add to it."""
    if worker().size == 1 or not (custom := custom_metrics(model)):
        return
    states: list[list[State]] = []
    # A model with its own train_step need not be able to test.
    with suppress(Exception), unchanged_variables():
        model.test_step(arrays.step_input(batch))  # This builds the metrics.
        model.reset_metrics()
        for _ in range(3):
            states.append([[np.array(v.numpy(), np.float64) for v in m.variables] for m in custom])
            model.test_step(arrays.step_input(batch))
    model.reset_metrics()
    idle = [
        metric.name
        for metric, *history in zip(custom, *states, strict=True)
        for empty, once, twice in (zip(*history, strict=True) if len(history) == 3 else ())
        if np.array_equal(once, twice) and not np.array_equal(empty, once)
    ]
    for names in exchange.gather(idle):
        if names:
            raise UsageError(
                f"The metric {names[0]!r} keeps a maximum or a last value, and only sums can be "
                "combined across ranks. Compute it from hvdnb.predict instead."
            )


def total_gain(model: Any, rows: int, carried: State | None = None) -> State:
    """What all ranks have added to the metrics. `carried` comes from a checkpoint."""
    gains = [g for g in exchange.gather(_gained(model)[1] if rows else None) if g is not None]
    return [
        np.sum(values, axis=0)
        for values in zip(*gains, *([carried] if carried else []), strict=True)
    ]


def combined_logs(
    model: Any,
    last_logs: Mapping[str, Any],
    rows: int,
    last_rows: int,
    carried: State | None = None,
) -> dict[str, Any]:
    """The same on every rank. A rank without rows may not even have built its metrics.

    `rows` are this rank's in all, and `last_rows` those in the last step that any rank took.
    """
    gain = total_gain(model, rows, carried)
    report = None
    if rows:
        own = plain(last_logs)
        sources = _sources(own, plain(model.get_metrics_result()))
        empty, _ = _gained(model)
        _write_state(model, [a + b for a, b in zip(empty, gain, strict=True)])
        report = own, sources, last_rows, plain(model.get_metrics_result())
    reports = [each for each in exchange.gather(report) if each]
    if not reports:
        return {}
    values, sources_by_rank, weights, results = zip(*reports, strict=True)
    # Keras numbers unnamed layers by how many a process has made, and names metrics after them.
    # So a rank that has made more, as in a sweep, has other names. The first rank's are used.
    named_alike = [
        sources
        for sources, own in zip(sources_by_rank, results, strict=True)
        if own.keys() == results[0].keys()
    ]
    logs = {}
    for name in values[0]:
        metrics = set.intersection(*(each[name] for each in named_alike))
        if metrics:
            logs[name] = results[0][name if name in metrics else min(metrics)]
        else:  # As in Keras, a value that no metric tracks is that of the last batch.
            logs[name] = _mean([each[name] for each in values], weights)
    return logs


def _sources(logs: dict[str, Any], results: dict[str, Any]) -> dict[str, set[str]]:
    """For each value that a step has returned, the metrics whose result it may be."""
    if logs.keys() == results.keys():
        return {name: {name} for name in logs}
    return {
        name: {metric for metric, result in results.items() if str(result) == str(value)}
        for name, value in logs.items()
    }


def _mean(values: list[Any], weights: Sequence[int]) -> Any:
    mean = np.average(values, axis=0, weights=weights if any(weights) else None)
    return mean if mean.ndim else float(mean)
