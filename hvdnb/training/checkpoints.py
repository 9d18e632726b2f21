"""When a fit is saved, what is saved, and how it resumes. Only rank 0 touches the folder."""

import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hvdnb.errors import UsageError
from hvdnb.training import checkpoint_files, replicas
from hvdnb.training.data.feeds import Position
from hvdnb.training.once import once
from hvdnb.training.optimizers import optimizers_of
from hvdnb.values import parse_duration

# Where EarlyStopping, ReduceLROnPlateau and ModelCheckpoint keep what they have seen.
_CALLBACK_MEMORY = ("wait", "best", "best_epoch", "cooldown_counter", "best_weights")


@dataclass
class FitState:
    seed: int
    workers: int
    epoch: int
    step_in_epoch: int = 0
    total_steps: int = 0
    position: Position = field(default_factory=Position)
    stopped_early: bool = False
    # The rate that a warm-up leads to.
    full_rate: float | None = None
    # What the finished steps of this epoch have added to the metrics.
    metrics: list[Any] | None = None
    history: dict[str, list[Any]] = field(default_factory=dict)
    history_epochs: list[int] = field(default_factory=list)


def _parse_interval(every: Any) -> tuple[str, float]:
    match = re.fullmatch(r"([1-9][0-9]*) ?(?:(epoch|step)s?)?", str(every).strip().lower())
    if match:
        return match[2] or "epoch", int(match[1])
    with suppress(UsageError):
        if isinstance(every, str) and every[-1:].isalpha():
            return "time", parse_duration(every)
    raise UsageError(
        f'checkpoint_every={every!r} is not known. Write 2 (epochs), "500 steps" or "10m".'
    )


def _signature(model: Any) -> dict[str, Any]:
    """What makes this model this model. Names don't: Keras numbers them anew in each run."""
    layers = []
    for layer in model._flatten_layers():
        config = {}
        with suppress(Exception):  # A custom layer may have no configuration.
            config = layer.get_config()
        plain = {
            key: value
            for key, value in config.items()
            if isinstance(value, str | int | float | tuple) and key not in ("name", "seed")
        }
        layers.append([type(layer).__name__, plain])
    return {
        "weights": [list(weight.shape) for weight in model.weights],
        "optimizer": [type(optimizer).__name__ for optimizer in optimizers_of(model)],
        "layers": layers,
    }


def _difference(saved: dict[str, Any], current: dict[str, Any]) -> str | None:
    current = json.loads(json.dumps(current, default=str))
    for part in ("weights", "optimizer"):
        if saved[part] != current[part]:
            return part
    # Another Keras version may add settings to a layer, so only common ones are compared.
    same = len(saved["layers"]) == len(current["layers"]) and all(
        kind == other_kind and all(other.get(key, value) == value for key, value in config.items())
        for (kind, config), (other_kind, other) in zip(
            saved["layers"], current["layers"], strict=True
        )
    )
    return None if same else "layers"


class Checkpoints:
    def __init__(self, folder: Any, every: Any, model: Any) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._unit, self._interval = _parse_interval(1 if every is None else every)
        self._model = model
        self._saved_at = time.monotonic()
        self._saved_step: int | None = None
        self._latest: tuple[Path, dict[str, Any]] | None = None

    def find(self) -> FitState | None:
        """Where the latest checkpoint stands."""

        def read() -> dict[str, Any] | None:
            self._latest = checkpoint_files.read_latest(self._folder)
            return dict(self._latest[1]["fit"]) if self._latest else None

        fields = once(read, per="cluster")
        if fields is None:
            return None
        fields["position"] = Position(**fields["position"])
        return FitState(**fields)

    def check_model(self) -> None:
        def check() -> None:
            assert self._latest
            if part := _difference(self._latest[1]["model"], _signature(self._model)):
                raise UsageError(
                    f"{self._folder} holds checkpoints of a different model (see its {part}). "
                    "They are untouched; choose another folder, or delete this one."
                )

        once(check, per="cluster")

    def load(self, state: FitState) -> None:
        """Into rank 0's model; the caller broadcasts."""

        def load() -> str:
            assert self._latest
            path, saved = self._latest
            checkpoint_files.load_weights(path, self._model)
            for variable, value in zip(
                replicas.seed_states(self._model), saved["seeds"], strict=False
            ):
                variable.assign(value)
            return str(path)

        path = once(load, per="cluster")
        self._saved_step = state.total_steps
        place = f"step {state.step_in_epoch} of epoch {state.epoch + 1}"
        place = place if state.step_in_epoch else f"epoch {state.epoch}"
        print(f"Resuming from {path}, after {place}, with its optimizer and learning rate.")

    def restore_callbacks(self, callbacks: Sequence[Any]) -> None:
        """After `on_train_begin`, where they forget."""
        saved: dict[str, Any] = once(
            lambda: self._latest[1]["callbacks"] if self._latest else {}, per="cluster"
        )
        for key, callback in _keyed(callbacks).items():
            vars(callback).update(saved.get(key, {}))

    def is_due(self, state: FitState, epoch_ended: bool) -> bool:
        """Rank 0's answer counts, since clocks differ."""
        if self._saved_step is None:
            self._saved_step = state.total_steps - (1 if epoch_ended else 0)
        if self._unit == "epoch":
            return epoch_ended and state.epoch % self._interval == 0
        if self._unit == "step":
            return state.total_steps >= self._saved_step + self._interval
        return time.monotonic() >= self._saved_at + self._interval

    def save(self, state: FitState, callbacks: Sequence[Any]) -> None:
        def write() -> None:
            memories = {
                key: {
                    name: vars(callback)[name]
                    for name in _CALLBACK_MEMORY
                    if name in vars(callback)
                }
                for key, callback in _keyed(callbacks).items()
            }
            content = {
                "model": _signature(self._model),
                "fit": asdict(state),
                "seeds": [seed.numpy() for seed in replicas.seed_states(self._model)],
                "callbacks": memories,
            }
            checkpoint_files.write(self._folder, self._model, content)

        once(write, per="cluster")
        self._saved_at, self._saved_step = time.monotonic(), state.total_steps


def _keyed(callbacks: Sequence[Any]) -> dict[str, Any]:
    """By class and count, which holds although only rank 0 has the writing callbacks."""
    keyed: dict[str, Any] = {}
    for callback in callbacks:
        name = type(callback).__name__
        keyed[f"{name} {sum(key.startswith(f'{name} ') for key in keyed)}"] = callback
    return keyed
