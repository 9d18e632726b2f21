"""`hvdnb.evaluate`: each rank takes its batches, and the metrics are combined at the end."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, count, islice
from typing import Any

import keras

from hvdnb.errors import UsageError
from hvdnb.training.argument_types import Callbacks, Data, Ownership, Parse, Verbosity
from hvdnb.training.data import arrays
from hvdnb.training.data.arrays import Batch
from hvdnb.training.data.feeds import Feed, Position
from hvdnb.training.data.inputs import make_feed, stated_ownership
from hvdnb.training.data.ownership import Request
from hvdnb.training.keras import callback_rules, metrics, overrides
from hvdnb.training.lockstep import next_test_step
from hvdnb.training.model_state import replicas
from hvdnb.training.step.stepper import Stepper, any_batch
from hvdnb.training.step.steps import cached, may_need_all_ranks, test_step, traced
from hvdnb.training.verification import automatic
from hvdnb.training.verification.report import Part
from hvdnb.worker.context import worker
from hvdnb.worker.progress import Reporter


def evaluate(
    model: keras.Model,
    x: Data = None,
    y: Data = None,
    batch_size: int | None = None,
    verbose: Verbosity = "auto",
    sample_weight: Data = None,
    steps: int | None = None,
    callbacks: Callbacks = None,
    return_dict: bool = True,
    *,
    parse: Parse = None,
    data: Ownership = None,
    verify: bool | None = None,
) -> dict[str, float] | list[float] | float:
    """`model.evaluate` over all the data: a dict of metrics, the same on every rank.

    `batch_size` and `steps` are per worker. `parse`, `data` and `verify` are as in `hvdnb.fit`.
    """
    require_compiled(model)
    arguments = {
        "x": x,
        "y": y,
        "batch_size": batch_size,
        "verbose": verbose,
        "sample_weight": sample_weight,
        "steps": steps,
        "callbacks": callbacks,
    }
    arguments = overrides.given(evaluate, arguments) | {"return_dict": return_dict}
    run = partial(_evaluate, model, parse, stated_ownership(data), verify)
    return overrides.call(model, "evaluate", arguments, run)


def _evaluate(
    model: Any,
    parse: Any,
    stated: str | None,
    verify: bool | None,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    verbose: Any = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = False,
) -> Any:
    request = Request(stated=stated, steps=steps)
    feed = make_feed(model, x, y, sample_weight, batch_size, parse, request)
    reporter = Reporter("evaluate", verbose, steps or feed.steps)
    reporter.describe_data(None if steps else feed.rows, feed.origin)
    spare, batches = one_pass(model, feed, steps)
    hooks = keras.callbacks.CallbackList(
        callback_rules.writing_once(callback_rules.as_list(callbacks), by_path=False),
        model=model,
        verbose=0,
        epochs=1,
        steps=reporter.steps,
    )
    metrics.check_additive(model, spare)
    with replicas.first_ranks_model(model):
        batches = automatic.verify(model, Part.EVALUATION, feed, batches, verify, steps)
        replicas.spread_seeds(model)
        logs, rows = evaluate_batches(model, spare, batches, hooks, reporter)
    reporter.describe_data(rows, feed.origin)
    reporter.report(logs, done=True)
    return logs if return_dict else as_keras_returns(model, logs)


def as_keras_returns(model: Any, logs: dict[str, Any]) -> Any:
    values = [logs[name] for name in sorted(logs, key=lambda name: name != "loss")]
    # An override expects what Keras gives, which is a bare number for a loss alone.
    return values[0] if len(values) == 1 and overrides.is_overridden(model, "evaluate") else values


def require_compiled(model: Any) -> None:
    worker()
    if not isinstance(model, keras.Model):
        raise UsageError("The first argument is the Keras model, as in hvdnb.fit(model, x, y).")
    if not replicas.is_compiled(model):
        raise UsageError(f"{model.name!r} is not compiled. Call model.compile(...) first.")


def one_pass(model: Any, feed: Feed, steps: int | None) -> tuple[Batch, Iterator[Batch]]:
    """Some batch, and this rank's in order. The model is built on every rank when this returns."""
    if feed.endless and steps is None:
        raise UsageError("The dataset repeats forever. Say how many steps to take.")
    batches = islice(feed.batches(Position(), None), steps)
    first = next(batches, None)
    return any_batch(model, first), batches if first is None else chain([first], batches)


def evaluate_batches(
    model: Any, spare: Batch, batches: Iterator[Batch], hooks: Any, reporter: Reporter | None = None
) -> tuple[dict[str, Any], int]:
    """The logs, and all ranks' rows. The ranks go in step, as a loss may span a whole batch."""
    function = cached(model, "test", lambda: traced(model, test_step(model)))
    stepper = Stepper(model, function, spare, may_need_all_ranks(model))
    model.reset_metrics()
    model.stop_evaluating = False
    hooks.on_test_begin()
    total = 0
    for index in count():
        batch = next(batches, None)
        rows = arrays.batch_rows(batch)
        everyones_rows = next_test_step(None if batch is None else rows, model.stop_evaluating)
        if everyones_rows is None:
            break
        if rows:
            hooks.on_test_batch_begin(index)
        stepper.take(batch, rows, everyones_rows)
        if rows:
            hooks.on_test_batch_end(index, stepper.logs)
        total += sum(everyones_rows)
        if reporter:
            reporter.step, reporter.samples = index + 1, stepper.rows
            if reporter.due:
                reporter.report(stepper.logs)
    logs = stepper.combined_logs()
    hooks.on_test_end(logs)
    return logs, total
