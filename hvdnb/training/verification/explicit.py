"""`hvdnb.verify`."""

from contextlib import suppress
from typing import Any

import keras

from hvdnb.errors import UsageError
from hvdnb.internals.keras import all_layers
from hvdnb.training.argument_types import Data, Ownership, Parse
from hvdnb.training.data.inputs import make_feed, stated_ownership
from hvdnb.training.data.ownership import Request
from hvdnb.training.keras import overrides
from hvdnb.training.model_state import replicas
from hvdnb.training.model_state.variable_snapshots import unchanged_variables
from hvdnb.training.step.stepper import any_batch
from hvdnb.training.verification import suspects
from hvdnb.training.verification.comparison import compare
from hvdnb.training.verification.report import Part, Report, Result
from hvdnb.training.verification.samples import MOST_STEPS
from hvdnb.worker import exchange
from hvdnb.worker.context import worker

_METHODS = {Part.TRAINING: "fit", Part.EVALUATION: "evaluate", Part.PREDICTION: "predict"}


class _Compared(BaseException):
    """Leaves a model's own `fit` before it acts on a result that it did not get."""


def verify(
    model: keras.Model,
    x: Data,
    y: Data = None,
    batch_size: int | None = None,
    *,
    sample_weight: Data = None,
    class_weight: dict[int, float] | None = None,
    parse: Parse = None,
    data: Ownership = None,
) -> Report:
    """Runs a few steps, an evaluation and a prediction, both distributed and as one process.

    Returns a report that names what differs, the likely cause and the remedy; `.ok` sums it up.
    The model, its optimizer and all random states stay as they were. The arguments are those of
    `hvdnb.fit`. Call it on every rank.
    """
    worker()
    if not isinstance(model, keras.Model):
        raise UsageError("The first argument is the Keras model, as in hvdnb.verify(model, x, y).")
    request = Request(stated=stated_ownership(data), steps=MOST_STEPS)
    labelled = {"x": x, "y": y, "batch_size": batch_size, "sample_weight": sample_weight}
    arguments = {
        Part.TRAINING: labelled | {"class_weight": class_weight},
        Part.EVALUATION: labelled,
        Part.PREDICTION: {"x": x, "batch_size": batch_size},
    }
    results = []
    for part in Part:
        if part == Part.PREDICTION or replicas.is_compiled(model):
            given = overrides.given(verify, arguments[part])
            results.append(_verify_part(model, part, given, parse, request))
        else:
            results.append(Result(part, obstacle="the model is not compiled"))
    return Report(exchange.broadcast(model.name), worker().size, results, _set_aside(model))


def _verify_part(
    model: Any, part: Part, arguments: dict[str, Any], parse: Any, request: Request
) -> Result:
    results = [Result(part, obstacle=f"its own {_METHODS[part]} never calls Keras's")]

    def run(
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        sample_weight: Any = None,
        class_weight: dict[int, float] | None = None,
        **_: Any,
    ) -> None:
        feed = make_feed(
            model, x, y, sample_weight, batch_size, parse, request, leave_untouched=True
        )
        first = feed.first_batches(MOST_STEPS)
        any_batch(model, first[0] if first else None)
        with replicas.first_ranks_model(model, is_quiet=True):
            results.append(compare(model, part, first, feed.last_step, class_weight))
        raise _Compared

    # An override that trains by itself must leave no trace either.
    with suppress(_Compared), unchanged_variables(replicas.weights_of(model)):
        overrides.call(model, _METHODS[part], arguments, run)
    return results[-1]


def _set_aside(model: Any) -> list[str]:
    kinds = [type(layer).__name__ for layer in all_layers(model)]
    found = ["dropout"] if any("Dropout" in kind for kind in kinds) else []
    if suspects.everywhere(model, Part.TRAINING) or any("Random" in kind for kind in kinds):
        found.append("random draws")
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.BatchNormalization) and not layer.synchronized:
            return [*found, "the batch statistics of BatchNormalization"]
    return found
