"""What a fit does with its checkpoint folder. All ranks call this; only rank 0 touches files."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hvdnb.errors import UsageError
from hvdnb.training.checkpoints import (
    adapters,
    callback_memory,
    files,
    health,
    loose_state,
    optimizer_state,
    signature,
    statistics,
)
from hvdnb.training.checkpoints.lock import FolderLock
from hvdnb.training.checkpoints.run_record import OLD_IS_USED, RunRecord
from hvdnb.training.checkpoints.schedule import Schedule
from hvdnb.training.checkpoints.settings import Arguments, describe_arguments
from hvdnb.training.checkpoints.state import FitState, from_saved, place_of
from hvdnb.training.gradients.optimizers import build
from hvdnb.training.model_state import replicas
from hvdnb.training.step.steps import has_own_train_step
from hvdnb.worker import exchange
from hvdnb.worker.context import note, worker
from hvdnb.worker.once import once


class Checkpoints:
    """The checkpoints of one fit, as a context in which `find` takes hold of the folder."""

    def __init__(self, folder: Any, every: Any, model: Any) -> None:
        self._folder = Path(folder).expanduser().absolute()
        if trial := worker().trial:
            self._folder /= trial.folder
        self._schedule = Schedule(every)
        self._model = model
        self._lock = FolderLock(self._folder)
        self._health = health.Health(model)
        self._loose = loose_state.LooseState(model)
        self._differs = self._said_nan = False
        # Rank 0 alone has these: this run, and the checkpoint that it resumes from.
        self._run: RunRecord | None = None
        self._path = self._folder
        self._saved: dict[str, Any] = {}
        self._follows_nan = False

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """Without a collective, since other ranks may be gone."""
        try:
            if self._run:
                with suppress(Exception):  # Nothing here may hide why the fit ended.
                    self._run.dials.remember()
                    # A callback may raise at a NaN, before any checkpoint is due.
                    if kind not in (None, UsageError) and (what := self._health.what_is_nan({})):
                        self._report_nan(what, "when it ended")
        finally:
            self._lock.release()

    def find(self, given: Arguments) -> FitState | None:
        """Where the last good checkpoint stands."""
        arguments = describe_arguments(given)
        state, self._follows_nan = once(lambda: self._find(arguments), per="cluster")
        if state is None and self._follows_nan:
            print(
                f"The last fit in {self._folder} went NaN and left no good checkpoint, "
                "so this one starts afresh."
            )
        return state

    def _find(self, arguments: dict[str, Any]) -> tuple[FitState | None, bool]:
        try:
            self._lock.hold()
            files.prove_writable(self._folder)
        except OSError as error:
            raise UsageError(
                f"Checkpoints cannot be written to {self._folder} ({error}). "
                "Choose another folder, or free some space if its disk is full."
            ) from None
        self._path, self._saved = self._folder, {}
        self._run = RunRecord(self._model, arguments)
        went_nan = files.is_marked_nan(self._folder)
        for path in reversed(files.oldest_first(self._folder)):
            saved = files.read_state(path)
            if health.is_nan_checkpoint(path, saved, self._model):
                went_nan = True
                continue
            self._path, self._saved = path, saved
            state = from_saved(saved["fit"])
            if went_nan and "run" in saved and self._run.has_new_rate(saved["run"]):
                state.full_rate = None  # A warm-up leads to the new rate.
            return state, went_nan
        if went_nan and not self._health.has_finite_weights():
            raise UsageError(
                f"The last fit in {self._folder} went NaN and left no good checkpoint, and this "
                "model's weights are NaN or infinite. Build the model again to start afresh."
            )
        return None, went_nan

    def resume(self, state: FitState, take_step: Callable[[], Any]) -> None:
        """Loads into rank 0's model, which the caller then broadcasts."""
        model = self._model
        if has_own_train_step(model):
            # Only a step builds its optimizers, and perhaps its layers.
            with loose_state.leaving_no_trace(model):
                take_step()
            model.reset_metrics()
            model.built = True
        once(self._check_model, per="cluster")
        if not has_own_train_step(model):
            build(model.optimizer, model.trainable_weights)
        given_statistics = statistics.read(model)
        path, lines, kept = once(self._load, per="cluster")
        lost = self._loose.restore(self._saved.pop("loose", None), kept)
        lines += [f"the model has no place for the saved {name}; it is left out" for name in lost]
        statistics.share(model, given_statistics)
        if sentence := statistics.change(model, given_statistics):
            lines.append(f"{sentence}; {OLD_IS_USED}")
        self._say_resumed(path, state, exchange.broadcast(lines))
        self._schedule.count_from(state)

    def _check_model(self) -> None:
        if part := signature.difference(self._path, self._saved, self._model):
            raise UsageError(
                f"{self._folder} holds checkpoints of a different model (see its {part}). "
                "They are untouched; choose another folder, or delete this one."
            )

    def _load(self) -> tuple[Path, list[str], dict[str, Any]]:
        assert self._run
        model, saved = self._model, self._saved
        lines: list[str] = []
        kept: dict[str, Any] = {}
        with adapters.restoring(model, saved.pop("lora", [])):
            if "run" in saved:
                with optimizer_state.restoring(model, saved.pop("optimizers")) as afresh:
                    lines, kept = self._run.take_up(saved["run"], afresh, self._follows_nan)
                    files.load_weights(self._path, model)
            else:
                files.load_weights(self._path, model)
                afresh = optimizer_state.never_stepped(model)
        for variable, value in zip(replicas.seed_states(model), saved["seeds"], strict=False):
            variable.assign(value)
        lines += [
            f"no saved state fits the {name} as it is now; it starts afresh" for name in afresh
        ]
        return self._path, lines, kept

    def _say_resumed(self, path: Path, state: FitState, differences: list[str]) -> None:
        self._differs = bool(differences)
        if self._follows_nan:
            print(f"The last fit in {self._folder} went NaN. This is its last good checkpoint:")
        if not differences:
            print(
                f"Resuming from {path}, after {place_of(state)}, "
                "with its optimizer and learning rate."
            )
            return
        print(f"Taking the weights from {path}, after {place_of(state)} of a run that differs.")
        note(
            f"this fit differs from the one saved in {self._folder}:\n"
            + "".join(f"  - {line}\n" for line in differences)
            + "For a run of its own, choose another checkpoint folder."
        )

    def say_nothing_was_left(self, state: FitState) -> None:
        """After a resumed fit that took no step."""
        if self._differs:
            ended = "was stopped by a callback" if state.stopped_early else "had ended"
            other_way = "" if state.stopped_early else " or raise epochs"
            print(
                f"Nothing was trained: the saved run {ended}, and the model now has its weights. "
                f"To train with these settings, choose another checkpoint folder{other_way}."
            )
        else:
            why = f": a callback stopped it after {place_of(state)}" if state.stopped_early else ""
            print(
                f"This fit is already complete{why}. "
                "For a new one, choose another checkpoint folder."
            )

    def restore_callbacks(self, callbacks: Sequence[Any]) -> None:
        """After `on_train_begin`, where they forget."""
        callback_memory.restore(callbacks, exchange.broadcast(self._saved.get("callbacks", {})))

    def is_due(self, state: FitState, epoch_ended: bool) -> bool:
        """Rank 0's answer counts, since clocks differ."""
        return self._schedule.is_due(state, epoch_ended)

    def save(self, state: FitState, callbacks: Sequence[Any]) -> bool:
        """Returns False for a fit that has gone NaN, of which nothing is written."""
        bad = list(filter(None, exchange.gather(self._health.what_is_nan(state.history))))
        if bad:
            self._report_nan(bad[0], f"by {place_of(state)}")
        else:
            loose = self._loose.read()
            once(lambda: self._write(state, callbacks, loose), per="cluster")
            self._said_nan = False
        self._schedule.count_from(state)
        return not bad

    def _write(self, state: FitState, callbacks: Sequence[Any], loose: list[Any]) -> None:
        assert self._run
        content = {
            "model": signature.outline(self._model),
            "fit": asdict(state),
            "seeds": [seed.numpy() for seed in replicas.seed_states(self._model)],
            "callbacks": callback_memory.read(callbacks),
            "run": self._run.as_saved(),
            "optimizers": optimizer_state.read(self._model),
            "loose": loose,
            "lora": adapters.read(self._model),
        }
        with files.explaining_failure(self._folder):
            if not self._folder.exists():
                note(f"{self._folder} has vanished with its checkpoints, and is made again.")
            self._lock.hold()
            files.write(self._folder, self._model, content)

    def _report_nan(self, what: str, when: str) -> None:
        if self._said_nan:
            return
        self._said_nan = True
        if worker().rank == 0:
            files.mark_nan(self._folder)
        note(
            f"{what} of this fit was NaN or infinite {when}, and such a state is not saved to "
            f"{self._folder}. Fix the data or lower the rate, and run the fit again: it goes on "
            "from the last good checkpoint, or starts afresh if there is none."
        )
