"""`hvdnb.evaluate`: each rank takes its batches, and the metrics are combined at the end."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import keras

from hvdnb.engine.context import worker
from hvdnb.errors import UsageError
from hvdnb.training import callback_rules, metrics, replicas
from hvdnb.training.data import arrays
from hvdnb.training.data.feeds import Batch, Feed, Position
from hvdnb.training.data.inputs import any_batch, make_feed
from hvdnb.training.progress import Reporter
from hvdnb.training.steps import cached, traced


def evaluate(
    model: Any,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    verbose: Any = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = True,
    *,
    parse: Any = None,
) -> dict[str, Any] | list[Any]:
    """`model.evaluate` over all the data: a dict of metrics, the same on every rank.

    `batch_size` and `steps` are per worker. `parse` turns one TFRecord into `(x, y)`.
    """
    require_compiled(model)
    feed = make_feed(model, x, y, sample_weight, batch_size, parse)
    reporter = Reporter("evaluate", verbose, steps or feed.steps)
    sample, batches = one_pass(model, feed, steps)
    hooks = keras.callbacks.CallbackList(
        callback_rules.writing_once(callback_rules.as_list(callbacks), by_path=False),
        model=model,
        verbose=0,
        epochs=1,
        steps=reporter.steps,
    )
    metrics.check_additive(model, sample)
    with replicas.first_ranks_weights(model):
        logs = evaluate_batches(model, batches, hooks, reporter)
    reporter.report(logs, done=True)
    return logs if return_dict else sorted_values(logs)


def sorted_values(logs: dict[str, Any]) -> list[Any]:
    return [logs[name] for name in sorted(logs, key=lambda name: name != "loss")]


def require_compiled(model: Any) -> None:
    worker()
    if not isinstance(model, keras.Model):
        raise UsageError("The first argument is the Keras model, as in hvdnb.fit(model, x, y).")
    if not (getattr(model, "compiled", False) or getattr(model, "_is_compiled", False)):
        raise UsageError(f"{model.name!r} is not compiled. Call model.compile(...) first.")


def one_pass(model: Any, feed: Feed, steps: int | None) -> tuple[Batch, Iterator[Batch]]:
    """Some batch, and this rank's in order. The model is built on every rank when this returns."""
    if feed.endless and steps is None:
        raise UsageError("The dataset repeats forever. Say how many steps to take.")
    batches = islice(feed.batches(Position(), None), steps)
    first = next(batches, None)
    return any_batch(model, first), batches if first is None else chain([first], batches)


def evaluate_batches(
    model: Any, batches: Iterator[Batch], hooks: Any, reporter: Reporter | None = None
) -> dict[str, Any]:
    step = cached(model, "test", lambda: traced(model, model.test_step, model.jit_compile))
    model.reset_metrics()
    hooks.on_test_begin()
    logs, rows = {}, 0
    for index, batch in enumerate(batches):
        hooks.on_test_batch_begin(index)
        logs = step(arrays.step_input(batch))
        hooks.on_test_batch_end(index, logs)
        rows += arrays.batch_rows(batch)
        if reporter:
            reporter.step, reporter.samples = index + 1, rows
            if reporter.due:
                reporter.report(logs)
    logs = metrics.combined_logs(model, logs, rows)
    hooks.on_test_end(logs)
    return logs
