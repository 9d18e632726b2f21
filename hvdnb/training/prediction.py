"""`hvdnb.predict`: each rank predicts its batches alone, and they are put in order at the end."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdnb.engine.context import worker
from hvdnb.errors import UsageError
from hvdnb.training import callback_rules, exchange, replicas
from hvdnb.training.data import arrays
from hvdnb.training.data.feeds import Batch
from hvdnb.training.data.inputs import make_feed
from hvdnb.training.evaluation import one_pass
from hvdnb.training.prediction_files import write_predictions
from hvdnb.training.progress import Reporter
from hvdnb.training.steps import cached, traced


def predict(
    model: Any,
    x: Any,
    batch_size: int | None = None,
    verbose: Any = "auto",
    steps: int | None = None,
    callbacks: Any = None,
    *,
    output: Any = None,
    parse: Any = None,
) -> Any:
    """One output per input, in input order, on every rank.

    With `output=DIR` they stream to `DIR/predictions.npy` (one file per output of the model),
    whose path is returned. A rank that passes its own part of the data gets its own part back.
    """
    worker()
    if not isinstance(model, keras.Model):
        raise UsageError("The first argument is the Keras model, as in hvdnb.predict(model, x).")
    feed = make_feed(model, x, batch_size=batch_size, parse=parse)
    reporter = Reporter("predict", verbose, steps or feed.steps)
    _, batches = one_pass(model, feed, steps)
    hooks = keras.callbacks.CallbackList(
        callback_rules.as_list(callbacks), model=model, verbose=0, epochs=1, steps=reporter.steps
    )
    with replicas.first_ranks_weights(model):
        outputs = _outputs(model, batches, hooks, reporter)
        if output is None:
            result = _collect(list(outputs), feed.whole)
        else:
            result = write_predictions(outputs, output, feed.whole)
    reporter.report(done=True)
    return result


def _outputs(model: Any, batches: Iterator[Batch], hooks: Any, reporter: Reporter) -> Iterator[Any]:
    step = cached(model, "predict", lambda: traced(model, model.predict_step, model.jit_compile))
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
