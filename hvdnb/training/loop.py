"""The training loop of `hvdnb.fit`.

Before each step the ranks tell each other how many rows they have. Gradients are weighted by
that, so a ragged last batch counts as it would in one process, and no rank runs out alone.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NoReturn

import keras

from hvdnb.errors import UsageError
from hvdnb.training.checkpoints import Checkpoints, FitState, callback_memory
from hvdnb.training.checkpoints.health import is_finite
from hvdnb.training.checkpoints.optimizer_state import rate_of
from hvdnb.training.checkpoints.state import place_of
from hvdnb.training.data import arrays, bad_rows
from hvdnb.training.data.arrays import Batch
from hvdnb.training.data.feeds import Feed, Position
from hvdnb.training.gradients.sharded_update import Shards
from hvdnb.training.keras import callback_rules, metrics
from hvdnb.training.keras.methods import CHANGED_ON_ONE_RANK
from hvdnb.training.lockstep import Agreed, Lockstep, Point, StoppedInStep, step_hooks
from hvdnb.training.model_state import replicas
from hvdnb.training.step import steps
from hvdnb.training.step.stepper import Stepper, any_batch
from hvdnb.training.step.whole_steps import WholeSteps
from hvdnb.training.validation import Validation
from hvdnb.training.verification import automatic
from hvdnb.training.verification.report import Part
from hvdnb.worker import exchange
from hvdnb.worker.context import note, saving, training, worker
from hvdnb.worker.progress import Reporter


@dataclass(frozen=True)
class FitPlan:
    """What one fit is to do."""

    feed: Feed
    epochs: int
    steps: int | None
    # With `steps_per_epoch`, epochs and passes over the data are independent.
    fixed_steps: bool
    shuffle: bool
    class_weight: dict[int, float] | None
    validation: Validation | None
    verbose: Any
    verify: bool | None
    shards_optimizer: bool


class FitLoop:
    """Runs a plan on this rank, in step with the others."""

    def __init__(
        self,
        model: Any,
        plan: FitPlan,
        state: FitState,
        callbacks: list[Any],
        checkpoints: Checkpoints | None,
    ) -> None:
        self._model, self._plan, self._state = model, plan, state
        self._callbacks, self._checkpoints = callbacks, checkpoints
        self._reporter = Reporter("fit", plan.verbose, plan.steps, plan.epochs)
        rows = None if plan.fixed_steps else plan.feed.rows
        self._reporter.describe_data(rows, plan.feed.origin)
        self._lockstep = Lockstep(model, callbacks)
        self._batches: Iterator[Batch] | None = None
        self._has_validated = False
        self._shards = Shards(model)
        self._last_steps: deque[bad_rows.Taken] = deque(maxlen=2)

    def run(self, resumes: bool) -> Any:
        model, plan, state = self._model, self._plan, self._state
        if resumes:
            callback_memory.keep_logs(self._callbacks)
            plan.feed.skip_passes(state.position.number)
        self._prepare(resumes)
        replicas.before_training(model)
        self._whole_steps = WholeSteps(model, self._shards.is_split)
        self._hooks = keras.callbacks.CallbackList(
            self._callbacks,
            add_history=True,
            model=model,
            verbose=0,
            epochs=plan.epochs,
            steps=plan.steps,
        )
        model.stop_training = state.stopped_early
        first_step, logs = state.total_steps, None
        with training(saves=self._checkpoints is not None):
            self._hooks.on_train_begin()
            model.history.history, model.history.epoch = state.history, state.history_epochs
            if resumes and self._checkpoints:
                self._checkpoints.restore_callbacks(self._callbacks)
            while state.epoch < plan.epochs and not model.stop_training:
                logs = self._run_epoch()
        self._shards.join()
        if state.total_steps > first_step and hasattr(model.optimizer, "finalize_variable_values"):
            model.optimizer.finalize_variable_values(model.trainable_weights)
        self._hooks.on_train_end(logs)
        callback_rules.share_restored_weights(model, self._callbacks)
        if state.total_steps > first_step:
            state.stopped_early = bool(model.stop_training)
            self._save()
            self._reporter.report(logs, done=True)
            self._look_at_weights()
        elif resumes and self._checkpoints:
            self._checkpoints.say_nothing_was_left(state)
        replicas.record_fit(model, CHANGED_ON_ONE_RANK)
        return model.history

    def _prepare(self, resumes: bool) -> None:
        model, plan, state = self._model, self._plan, self._state
        has_other_parts = state.position.parts not in (0, plan.feed.parts) or (
            state.workers != worker().size and not plan.feed.whole
        )
        if has_other_parts and state.position.steps:
            note("the ranks' parts of the data have changed, so this epoch starts over.")
            state.position, state.step_in_epoch = Position(state.position.number), 0
            state.metrics = state.unvalidated_logs = None
        state.workers = worker().size
        first = self._next_batch()
        if state.position.steps and not any(exchange.gather(first is not None)):
            self._start_next_pass()
            first = self._next_batch()
        self._spare = any_batch(model, first)
        batches = chain([] if first is None else [first], self._batches or ())
        replicas.align_constants(model)
        self._make_stepper()
        if resumes and self._checkpoints:
            self._checkpoints.resume(state, lambda: self._stepper.run(self._spare, 0.0))
            self._make_stepper()  # The checkpoint may have brought other constants.
        metrics.check_additive(model, self._spare)
        self._broadcast()
        self._batches = batches
        if state.epoch < plan.epochs and not state.stopped_early:
            most = plan.steps if plan.fixed_steps else None
            self._batches = automatic.verify(
                model, Part.TRAINING, plan.feed, batches, plan.verify, most, plan.class_weight
            )
            if self._weights_sent != len(replicas.weights_of(model)):  # That has built it.
                self._broadcast()
            if plan.shards_optimizer:
                self._shards.split()
                self._make_stepper()

    def _make_stepper(self) -> None:
        model = self._model

        def make() -> steps.StepFunction:
            return steps.traced(model, steps.distributed_step(model, True))

        # A sharded step holds this fit's parts.
        step = make() if self._shards.is_split else steps.cached(model, "train", make)
        self._stepper = Stepper(model, step, self._spare)
        self._stepper.class_weight = self._plan.class_weight

    def _broadcast(self) -> None:
        with self._shards.whole():
            replicas.broadcast_model(self._model)
        replicas.spread_seeds(self._model)
        self._weights_sent: int | None = len(replicas.weights_of(self._model))

    @property
    def _seed(self) -> int | None:
        return self._state.seed if self._plan.shuffle else None

    def _next_batch(self) -> Batch | None:
        if self._batches is None:
            self._plan.feed.begin(self._state.position)
            self._batches = self._plan.feed.batches(replace(self._state.position), self._seed)
        return next(self._batches, None)

    def _start_next_pass(self) -> None:
        self._state.position, self._batches = Position(self._state.position.number + 1), None

    def _run_epoch(self) -> dict[str, Any]:
        model, state = self._model, self._state
        model.reset_metrics()
        self._stepper.reset()
        self._reporter.begin_epoch(state.epoch + 1)
        self._begin_epoch()
        logs, state.unvalidated_logs = state.unvalidated_logs, None
        if logs is None:
            self._run_steps()
            logs = self._stepper.combined_logs(state.metrics)
            replicas.average_statistics(model, self._stepper.rows > 0)
        logs |= self._validate(logs)
        saves = any(isinstance(each, keras.callbacks.ModelCheckpoint) for each in self._callbacks)
        try:
            with self._shards.whole(saves):
                self._hooks.on_epoch_end(state.epoch, logs)
        finally:  # A callback prunes a trial by raising, and this epoch is the reason.
            self._reporter.end_epoch(logs)
        if self._plan.verbose == 2:
            values = "  ".join(f"{k} {v:.4g}" for k, v in logs.items() if isinstance(v, float))
            print(f"Epoch {state.epoch + 1}/{self._plan.epochs}  {values}")
        state.epoch, state.step_in_epoch, state.metrics = state.epoch + 1, 0, None
        self._stepper.reset()
        agreed = self._agree(Point.EPOCH_END)
        if agreed.save and state.epoch < self._plan.epochs and not model.stop_training:
            self._save()
        return logs

    def _begin_epoch(self) -> None:
        """In the middle of a resumed epoch, a scheduler has set that epoch's rate already."""
        rate = rate_of(self._model.optimizer) if self._state.step_in_epoch else None
        before = rate.numpy() if rate is not None and hasattr(rate, "assign") else None
        self._hooks.on_epoch_begin(self._state.epoch)
        if rate is not None and before is not None:
            rate.assign(before)

    def _run_steps(self) -> None:
        plan, state, reporter, stepper = self._plan, self._state, self._reporter, self._stepper
        # Of all ranks. Only a whole epoch says how many rows an epoch has.
        epoch_rows, is_whole_epoch = 0, state.step_in_epoch == 0
        hooks_begin, hooks_end = step_hooks(self._callbacks)
        while not (plan.fixed_steps and state.step_in_epoch >= (plan.steps or 0)):
            index = state.step_in_epoch
            self._lockstep.describe(f"in step {index + 1} of epoch {state.epoch + 1}")
            batch = self._next_batch()
            rows = arrays.batch_rows(batch)
            agreed = self._agree(Point.NEXT_BATCH, rows)
            if self._model.stop_training:
                break
            if not any(agreed.rows):
                if state.position.steps == 0:
                    raise UsageError("The data ran out. Pass a dataset that can be read again.")
                self._start_next_pass()
                if plan.fixed_steps:
                    continue
                break
            if agreed.save:
                self._save()
            if hooks_begin:
                self._hooks.on_train_batch_begin(index)
            if self._lockstep.hooks_step_begin:
                self._agree(Point.STEP_BEGIN)
            self._whole_steps.begin()
            stepper.take(batch, rows, agreed.rows)
            self._whole_steps.end()
            epoch_rows += sum(agreed.rows)
            self._watch_loss(batch)
            self._count_step(agreed.rows, rows)
            if hooks_end:
                self._hooks.on_train_batch_end(index, stepper.logs)
            if reporter.due:
                reporter.report(stepper.logs)
        if is_whole_epoch and not self._model.stop_training:
            reporter.describe_data(epoch_rows, plan.feed.origin)

    def _watch_loss(self, batch: Batch | None) -> None:
        state, at = self._state, self._state.position
        self._last_steps.append(bad_rows.Taken(batch, at.number, at.rows, at.steps))
        self._reporter.loss_watch.check(
            self._stepper.logs,
            state.epoch + 1,
            state.step_in_epoch + 1,
            lambda: bad_rows.explain(self._plan.feed, self._seed, self._last_steps),
        )

    def _look_at_weights(self) -> None:
        """Checkpoints do this for themselves."""
        if self._checkpoints or self._reporter.loss_watch.has_fired or worker().rank:
            return
        if not all(map(is_finite, self._model.trainable_weights)):
            note(
                "some weights have become NaN or infinite, although the loss has not. ReLU can "
                "turn NaN into 0, so look for NaN in the inputs."
            )

    def _count_step(self, everyones_rows: list[int], rows: int) -> None:
        state, position = self._state, self._state.position
        state.step_in_epoch += 1
        state.total_steps += 1
        position.steps += 1
        position.rows += sum(everyones_rows)
        position.batches += sum(map(bool, everyones_rows))
        self._reporter.step = state.step_in_epoch
        self._reporter.samples += rows
        if self._weights_sent is not None:
            # A model without `call` has weights only after its first step.
            if self._weights_sent != len(replicas.weights_of(self._model)):
                self._broadcast()
            self._weights_sent = None

    def _agree(self, point: Point, rows: int = 0) -> Agreed:
        state, checkpoints = self._state, self._checkpoints
        due = bool(checkpoints and checkpoints.is_due(state, point == Point.EPOCH_END))
        agreed = self._lockstep.agree(point, state.step_in_epoch, rows, due)
        # At the end of the data a checkpoint would have no step to resume with.
        if agreed.interrupt and (any(agreed.rows) or point == Point.EPOCH_END):
            self._stop()
        return agreed

    def _stop(self) -> NoReturn:
        """On all ranks, once they have agreed on an interrupt."""
        with saving() if self._checkpoints else nullcontext():
            replicas.average_statistics(self._model, self._stepper.rows > 0)
            self._shards.join()
            is_saved = self._save()
        if is_saved and worker().rank == 0:
            place = place_of(self._state)
            note(f"the checkpoint is written. Run the fit again to go on after {place}.")
        raise KeyboardInterrupt

    def _validate(self, epoch_logs: dict[str, Any]) -> dict[str, Any]:
        validation = self._plan.validation
        if not (validation and validation.is_due(self._state.epoch + 1)):
            return {}
        try:
            logs = validation.run(self._model, self._hooks, is_first=not self._has_validated)
        except StoppedInStep:
            self._state.unvalidated_logs = epoch_logs
            self._stepper.reset()
            self._stop()
        self._has_validated = True
        return {f"val_{name}": value for name, value in logs.items()}

    def _save(self) -> bool:
        """Returns whether a checkpoint was written."""
        if not self._checkpoints:
            return False
        with saving():
            state = self._state
            self._model.built = True  # Keras never marks a model without `call`.
            replicas.average_statistics(self._model, self._stepper.rows > 0)
            gain = metrics.total_gain(self._model, self._stepper.rows, state.metrics)
            with self._shards.whole(worker().rank == 0):
                return self._checkpoints.save(replace(state, metrics=gain or None), self._callbacks)
