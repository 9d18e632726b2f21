"""From which quantities differ to the likely cause, and its remedy."""

from dataclasses import replace
from typing import Any

from hvdnb.training.verification import suspects
from hvdnb.training.verification.report import Part, Result
from hvdnb.training.verification.runs import GRADIENTS, STATE, WEIGHTS
from hvdnb.worker.context import worker

_ONE_WORKER = "use one worker (%hvd start -n 1)"


def explain(model: Any, result: Result, mixes_rows: bool) -> Result:
    """`mixes_rows` says whether the outputs differ already."""
    cause, remedy = _cause(model, result, mixes_rows)
    return replace(result, cause=cause, remedy=remedy)


def _naming(places: list[str]) -> str:
    return f" (look at {', '.join(places[:3])})" if places else ""


def _cause(model: Any, result: Result, mixes_rows: bool) -> tuple[str, str]:
    differing = {each.name: each for each in result.differences}
    layers, losses = suspects.in_forward_pass(model), suspects.in_losses(model)
    own_steps = suspects.in_steps(model, result.part)
    if stateful := suspects.carries_state(model):
        return (
            f"The model carries state from one batch to the next{_naming(stateful)}, and each "
            "rank sees only some of the batches.",
            f"Give each rank whole series of its own, or {_ONE_WORKER}.",
        )
    if mixes_rows:
        return (
            "A row's output depends on the other rows of its batch, or on earlier batches"
            f"{_naming(layers or own_steps)}, and each rank sees only its own. Or that code "
            "reads a variable that differs between the ranks.",
            "Compute each row by itself, use BatchNormalization(synchronized=True) for a batch's "
            f"statistics, or {_ONE_WORKER}.",
        )
    is_loss = [name for name in differing if "loss" in name]
    shown = differing.get(GRADIENTS) or (differing[is_loss[0]] if is_loss else None)
    if shown and abs(shown.ratio * worker().size - 1) < 0.25:
        return (
            f"The loss seems to be a sum over the batch{_naming(losses + own_steps + layers)}, and "
            "the ranks' losses are averaged.",
            "Take the mean over the rows, or compile a Keras loss with reduction='sum'.",
        )
    if is_loss or (GRADIENTS in differing and not own_steps):
        return (
            "The loss is not a mean over rows: it relates the rows of a batch to each other, or "
            f"divides by a count of its own{_naming(losses + own_steps + layers)}. Each rank "
            "computes it on its own batch.",
            "Return one loss for each row, and leave masking to mask_zero or sample weights. If it "
            "needs the whole batch, pass its inputs through hvdnb.global_batch.",
        )
    if GRADIENTS in differing or WEIGHTS in differing:
        return (
            f"The step depends on a rank's own batch as a whole{_naming(own_steps)}.",
            "Let the loss be a mean over rows, and change gradients only after tape.gradient and "
            "outside of loops. The optimizer's clipnorm and global_clipnorm are exact.",
        )
    if STATE in differing and result.part == Part.TRAINING:
        return (
            f"A layer updates its own state from the batch{_naming(layers + own_steps)}, and the "
            "ranks' states are averaged only after each epoch.",
            f"Combine the update with hvd.allreduce inside the layer, or {_ONE_WORKER}.",
        )
    return (
        "A value is computed for each batch as a whole"
        f"{_naming(suspects.in_metrics(model) + own_steps)}, so it depends on how the rows are "
        "split. The weights are not affected.",
        "Write it as a keras.metrics.Metric that keeps sums, or compute it from hvdnb.predict.",
    )
