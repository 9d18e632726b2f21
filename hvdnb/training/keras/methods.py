"""What Keras's own `fit`, `evaluate` and `predict` gain on a worker."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from hvdnb.errors import UsageError
from hvdnb.internals.keras import KERAS
from hvdnb.internals.tensorflow import TENSORFLOW
from hvdnb.training.data import file_caches, pipelines
from hvdnb.training.data.sharding import OVERLAPPING_PARTS
from hvdnb.training.gradients import tapes
from hvdnb.training.gradients.optimizers import IS_KERAS_2, first_reducer
from hvdnb.training.keras import callback_rules, overrides, step_functions
from hvdnb.training.keras.callbacks import BroadcastGlobalVariablesCallback, Logs
from hvdnb.training.lockstep import Lockstep, Point
from hvdnb.training.model_state import replicas
from hvdnb.training.step import random_draws
from hvdnb.training.step.steps import forget_traces
from hvdnb.training.step.whole_steps import WholeSteps
from hvdnb.training.step.xla import note_xla_off
from hvdnb.worker.context import note, training, worker
from hvdnb.worker.progress import Reporter

_NOT_DISTRIBUTED = (
    "Its optimizer is not distributed, so each rank trained alone. Use hvdnb.fit, or wrap the "
    "optimizer in hvd.DistributedOptimizer; load a saved model with hvd.load_model."
)
_REPEATED = (
    "model.fit did not share the work, so every rank has repeated the same training. "
    "To train faster, call hvdnb.fit(model, ...) instead."
)
CHANGED_ON_ONE_RANK = (
    "Gradients were averaged, so a callback or the model's own train_step changes weights "
    "differently by rank. hvdnb.check_sync(model) names them."
)


class _Guard(keras.callbacks.Callback):
    """Comes after the user's callbacks, and carries their decisions to all ranks."""

    def __init__(self, lockstep: Lockstep, process_set: Any) -> None:
        super().__init__()
        self._lockstep = lockstep
        self._process_set = process_set
        self._epoch = self._steps = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._whole_steps = WholeSteps(self.model)
        if len(self._process_set.ranks) == worker().size:
            replicas.before_training(self.model)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch, self._steps = epoch + 1, 0

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._lockstep.describe(f"in step {batch + 1} of epoch {self._epoch}")
        if batch == 0 or self._lockstep.hooks_step_begin:  # After on_epoch_begin, too.
            self._agree(Point.STEP_BEGIN)
        self._whole_steps.begin()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._whole_steps.end()
        self._agree(Point.STEP_END)
        self._steps = batch + 1

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._lockstep.describe(f"has finished epoch {self._epoch} after step {self._steps}")
        self._agree(Point.EPOCH_END)

    def on_train_end(self, logs: Logs = None) -> None:
        self._lockstep.describe(f"has finished the fit after epoch {self._epoch}")
        self._agree(Point.FIT_END)

    def _agree(self, point: Point) -> None:
        interrupt = self._lockstep.agree(point, self._steps).interrupt
        if interrupt or point >= Point.EPOCH_END:
            replicas.average_statistics(self.model, process_set=self._process_set)
        if interrupt:
            raise KeyboardInterrupt


class _Progress(keras.callbacks.Callback):
    def __init__(self, title: str, verbose: Any) -> None:
        super().__init__()
        self._title = title
        self._reporter = Reporter(title, verbose, None)
        self._earlier_samples = 0
        self.has_stepped = False
        hooks = {"fit": "train", "evaluate": "test", "predict": "predict"}[title]
        setattr(self, f"on_{hooks}_batch_end", self._on_step)
        setattr(self, f"on_{hooks}_end", lambda logs=None: self._reporter.report(logs, done=True))

    def set_params(self, params: dict[str, Any]) -> None:
        self._reporter.steps = params.get("steps")
        self._reporter.epochs = params.get("epochs", 0) if self._title == "fit" else 0

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._reporter.begin_epoch(epoch + 1)
        self._earlier_samples = self._reporter.samples

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._reporter.end_epoch(logs)

    def _on_step(self, batch: int, logs: Logs = None) -> None:
        reporter = self._reporter
        reporter.step, self.has_stepped = batch + 1, True
        if self._title == "predict":
            reporter.samples += tf.nest.flatten((logs or {})["outputs"])[0].shape[0] or 0
            logs = None
        elif (reporter.due or reporter.step == reporter.steps) and self.model.metrics:
            # The mean of the loss is the only place where Keras counts the samples.
            count = getattr(self.model.metrics[0], "count", None)
            if isinstance(count, tf.distribute.DistributedValues):
                # Reading the whole is a collective, and the ranks report at different steps.
                count = tf.add_n(self.model.distribute_strategy.experimental_local_results(count))
            reporter.samples = self._earlier_samples + (0 if count is None else int(count.numpy()))
        if self._title == "fit":
            reporter.loss_watch.check(logs or {}, reporter.epoch, reporter.step)
        if reporter.due:
            reporter.report(logs)


def _with_progress(method: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        if distributed := overrides.redirected(args[0], method.__name__):
            return distributed(**{k: v for k, v in call.arguments.items() if k != "self"})
        callbacks = call.arguments.get("callbacks")
        if isinstance(callbacks, keras.callbacks.CallbackList) and method.__name__ != "fit":
            return method(*args, **kwargs)  # This is the validation inside a fit.
        verbose = call.arguments.get("verbose", "auto")
        call.arguments["verbose"] = 2 if verbose == 2 else 0
        progress = _Progress(method.__name__, verbose in ("auto", 1))

        def proceed(callbacks: list[Any]) -> Any:
            call.arguments["callbacks"] = [*callbacks, progress]
            return method(*call.args, **call.kwargs)

        try:
            return run(args[0], callback_rules.as_list(callbacks), proceed)
        except KeyboardInterrupt:
            if not progress.has_stepped:  # Only a function's first trace may make variables.
                forget_traces(args[0])
            raise

    return wrapper


def _fit(model: Any, callbacks: list[Any], proceed: Callable[[list[Any]], Any]) -> Any:
    if isinstance(model.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy):
        if not IS_KERAS_2:
            raise UsageError(
                "Keras 3 cannot fit under MultiWorkerMirroredStrategy. Build the model outside "
                "strategy.scope() and use hvdnb.fit, write a loop with strategy.run, or start "
                "with --legacy-keras."
            )
        return proceed(callbacks)
    callback_rules.note_files(callbacks)
    reducer = first_reducer(model)
    if reducer is None or not reducer.process_set.included():
        history = proceed(callbacks)
        if reducer is None:
            is_stock = all(
                code.__module__.startswith(("keras.", "tf_keras."))
                for code in (model.train_step, type(model.optimizer))
            )  # Other code may average the gradients itself.
            replicas.record_fit(model, _NOT_DISTRIBUTED, _REPEATED if is_stock else "")
        return history

    process_set = reducer.process_set
    if IS_KERAS_2 and model.jit_compile:
        note_xla_off("has no kernels for Horovod's part in Keras 2's train_step")
        model.jit_compile = False
    if len(process_set.ranks) == worker().size and not reducer.local_variables:
        replicas.align_constants(model, of_training=False)
    callbacks = callback_rules.writing_once(callbacks, True, process_set)
    broadcasts = [c for c in callbacks if isinstance(c, BroadcastGlobalVariablesCallback)]
    others = [c for c in callbacks if c not in broadcasts]
    guard = _Guard(Lockstep(model, others, process_set), process_set)
    if not broadcasts:
        callbacks.insert(0, BroadcastGlobalVariablesCallback())
    with training():
        history = proceed([*callbacks, guard])
    callback_rules.share_restored_weights(model, callbacks, process_set)
    if len(process_set.ranks) == worker().size:
        replicas.record_fit(model, CHANGED_ON_ONE_RANK)
    return history


def _hook_input_pipelines() -> None:
    # Keras turns every input into a dataset, and passes that through this method.
    strategy = tf.distribute.get_strategy()
    distribute = strategy.experimental_distribute_dataset

    def distribute_tuned(dataset: Any, options: Any = None) -> Any:
        # Only a note, as Horovod scripts have to run unchanged. One rank may be here alone.
        if (0, 0) in pipelines.seeds_before_sharding(dataset):
            note(OVERLAPPING_PARTS)
        return distribute(pipelines.tuned(dataset), options)

    TENSORFLOW.patch(strategy, "experimental_distribute_dataset", distribute_tuned)


def install() -> None:
    _hook_input_pipelines()
    file_caches.install()
    random_draws.install()
    tapes.install()
    model = keras.Model
    KERAS.patch(model, "fit", _with_progress(model.fit, _fit))
    overrides.installed["fit"] = model.fit
    for name in ("evaluate", "predict"):
        method = _with_progress(getattr(model, name), lambda _, callbacks, run: run(callbacks))
        KERAS.patch(model, name, method)
    if not IS_KERAS_2:
        step_functions.install()
