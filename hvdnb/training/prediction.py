"""`hvdnb.predict`: each rank predicts its batches alone, and they are put in order at the end."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdnb.errors import UsageError
from hvdnb.training.argument_types import Callbacks, Data, Folder, Ownership, Parse, Verbosity
from hvdnb.training.data import arrays
from hvdnb.training.data.array_feed import ArrayFeed
from hvdnb.training.data.arrays import Batch
from hvdnb.training.data.inputs import make_feed, stated_ownership
from hvdnb.training.data.ownership import Request, Use
from hvdnb.training.evaluation import one_pass
from hvdnb.training.keras import callback_rules, overrides
from hvdnb.training.model_state import replicas
from hvdnb.training.prediction_files import write_predictions
from hvdnb.training.step.steps import cached, predict_step, traced
from hvdnb.training.verification import automatic
from hvdnb.training.verification.report import Part
from hvdnb.worker import exchange
from hvdnb.worker.context import note, worker
from hvdnb.worker.progress import Reporter


def predict(
    model: keras.Model,
    x: Data,
    batch_size: int | None = None,
    verbose: Verbosity = "auto",
    steps: int | None = None,
    callbacks: Callbacks = None,
    *,
    output: Folder | None = None,
    parse: Parse = None,
    data: Ownership = None,
    verify: bool | None = None,
) -> Any:
    """One output per input, in input order, on every rank.

    With `output=DIR` they stream to `DIR/predictions.npy` (one file per output of the model),
    whose path is returned. A rank that passes its own part of the data gets its own part back.
    `parse`, `data` and `verify` are as in `hvdnb.fit`.
    """
    worker()
    if not isinstance(model, keras.Model):
        raise UsageError("The first argument is the Keras model, as in hvdnb.predict(model, x).")
    arguments = {
        "x": x,
        "batch_size": batch_size,
        "verbose": verbose,
        "steps": steps,
        "callbacks": callbacks,
    }
    arguments = overrides.given(predict, arguments)
    run = partial(_predict, model, output, parse, stated_ownership(data), verify)
    if output is None:
        return overrides.call(model, "predict", arguments, run)
    return _to_files(model, arguments, run)


def _to_files(model: Any, arguments: dict[str, Any], run: Callable[..., Any]) -> Any:
    """An override that changes the predictions would be handed their paths instead."""
    written: list[Any] = []

    def write(**arguments: Any) -> Any:
        written.append(run(**arguments))
        return written[-1]

    try:
        result = overrides.call(model, "predict", arguments, write)
        if len(written) == 1 and result is written[0]:
            return result
    except Exception:
        if not written:
            raise
    for path in tf.nest.flatten(written) if worker().rank == 0 else ():
        Path(path).unlink(missing_ok=True)
    raise UsageError(
        f"{type(model).__name__}.predict changes what Keras's predict returns, so that cannot go "
        "straight to files. Leave out output=, or move the change into predict_step."
    )


def _predict(
    model: Any,
    output: Any,
    parse: Any,
    stated: str | None,
    verify: bool | None,
    x: Any = None,
    batch_size: int | None = None,
    verbose: Any = "auto",
    steps: int | None = None,
    callbacks: Any = None,
) -> Any:
    request = Request(Use.OWN_ORDER if output is None else Use.JOINING, stated, steps)
    feed = make_feed(model, x, batch_size=batch_size, parse=parse, request=request)
    reporter = Reporter("predict", verbose, steps or feed.steps)
    reporter.describe_data(None if steps else feed.rows, feed.origin)
    _, batches = one_pass(model, feed, steps)
    hooks = keras.callbacks.CallbackList(
        callback_rules.as_list(callbacks), model=model, verbose=0, epochs=1, steps=reporter.steps
    )
    with replicas.first_ranks_model(model):
        # A rank that predicts its own part is one process already.
        if feed.whole or verify:
            batches = automatic.verify(model, Part.PREDICTION, feed, batches, verify, steps)
        replicas.spread_seeds(model)
        outputs = _outputs(model, batches, hooks, reporter)
        if output is None:
            result = _collect(list(outputs), feed.whole)
        else:
            if not (feed.whole or isinstance(feed, ArrayFeed)):
                note(
                    "the file has rank 0's rows, then rank 1's and so on. That is not the order "
                    "that the dataset had before sharding. To keep that, pass the whole dataset."
                )
            result = write_predictions(outputs, output, feed.whole)
    reporter.describe_data(sum(exchange.gather(reporter.samples)), feed.origin)
    reporter.report(done=True)
    return result


def _outputs(model: Any, batches: Iterator[Batch], hooks: Any, reporter: Reporter) -> Iterator[Any]:
    step = cached(model, "predict", lambda: traced(model, predict_step(model)))
    hooks.on_predict_begin()
    for index, batch in enumerate(batches):
        hooks.on_predict_batch_begin(index)
        outputs = step(arrays.step_input(batch[:1]))
        if hooks.callbacks:
            hooks.on_predict_batch_end(index, {"outputs": outputs})
        yield arrays.map_arrays(lambda t: t.numpy() if isinstance(t, tf.Tensor) else t, outputs)
        reporter.step = index + 1
        reporter.samples += arrays.batch_rows(batch)
        if reporter.due:
            reporter.report()
    hooks.on_predict_end()


def _collect(own: list[Any], whole: bool) -> Any:
    if whole:
        ordered = [b for step in zip_longest(*exchange.gather(own)) for b in step if b is not None]
    else:
        # A rank without rows learns the outputs' shapes from the others.
        empty = [arrays.map_arrays(lambda array: array[:0], batch) for batch in own[:1]]
        shapes = [batch for batches in exchange.gather(empty) for batch in batches]
        ordered = own or shapes[:1]
    return tf.nest.map_structure(_concatenate, *ordered)


def _concatenate(*parts: Any) -> Any:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts))
    if isinstance(parts[0], tf.RaggedTensor):
        return tf.concat(parts, 0)
    if len({part.shape[1:] for part in parts}) > 1:
        return tf.concat([tf.RaggedTensor.from_tensor(part) for part in parts], 0)
    return np.concatenate(parts)
