"""The evaluation after an epoch of `hvdnb.fit`."""

from dataclasses import dataclass
from typing import Any

from hvdnb.training.data import arrays
from hvdnb.training.data.array_feed import ArrayFeed
from hvdnb.training.data.feeds import Feed
from hvdnb.training.data.inputs import make_feed
from hvdnb.training.data.ownership import Request
from hvdnb.training.evaluation import as_keras_returns, evaluate_batches, one_pass
from hvdnb.training.keras import overrides
from hvdnb.training.verification import automatic
from hvdnb.training.verification.report import Part


@dataclass(frozen=True)
class Validation:
    """What is held out, and how often it is evaluated."""

    feed: Feed
    batch_size: int | None
    steps: int | None
    frequency: int | list[int]
    verify: bool | None
    # x, y and sample_weight as the user gave them; None after validation_split.
    given: tuple[Any, Any, Any] | None = None

    def is_due(self, epoch: int) -> bool:
        every = self.frequency
        return epoch % every == 0 if isinstance(every, int) else epoch in every

    def run(self, model: Any, hooks: Any, is_first: bool) -> dict[str, Any]:
        """As Keras does, through the model's `evaluate`, which is told that the data is ready."""

        def evaluate(
            x: Any = None,
            y: Any = None,
            sample_weight: Any = None,
            batch_size: int | None = None,
            return_dict: bool = False,
            _use_cached_eval_dataset: bool = False,
            **_: Any,
        ) -> Any:
            feed = self.feed
            if not _use_cached_eval_dataset:  # keras-hub has preprocessed it on the way.
                request = Request(stated=None if feed.whole else "sharded", steps=self.steps)
                feed = make_feed(model, x, y, sample_weight, batch_size, request=request)
            spare, batches = one_pass(model, feed, self.steps)
            if is_first:
                batches = automatic.verify(
                    model, Part.EVALUATION, feed, batches, self.verify, self.steps
                )
            logs, _rows = evaluate_batches(model, spare, batches, hooks)
            return logs if return_dict else as_keras_returns(model, logs)

        if not overrides.is_overridden(model, "evaluate"):
            return evaluate(return_dict=True, _use_cached_eval_dataset=True)
        x, y, sample_weight = self.given or self._held_out_rows()
        arguments = {
            "x": x,
            "y": y,
            "sample_weight": sample_weight,
            "batch_size": self.batch_size,
            "steps": self.steps,
            "callbacks": hooks,
            "return_dict": True,
            "_use_cached_eval_dataset": True,
        }
        if not overrides.takes(model.evaluate, arguments):  # Keras's own fit would fail on it.
            return evaluate(return_dict=True, _use_cached_eval_dataset=True)
        return overrides.call(model, "evaluate", arguments, evaluate)

    def _held_out_rows(self) -> tuple[Any, ...]:
        assert isinstance(self.feed, ArrayFeed)
        rows = arrays.take_rows(self.feed.data, arrays.as_index(self.feed.selection))
        return (*rows, None, None)[:3]
