"""What a checkpoint notes about its run, and how this fit differs from that."""

from typing import Any

from hvdnb.training.checkpoints import loose_state, settings
from hvdnb.training.checkpoints.dials import Dials
from hvdnb.training.checkpoints.graph import describe_graph
from hvdnb.training.checkpoints.signature import tunings

NEW_IS_USED = "the new one is used"
OLD_IS_USED = "the checkpoint's is used"


class RunRecord:
    """Keeps the run as it began beside the run as it is, since callbacks may change it."""

    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        self._model, self._arguments = model, arguments
        self._graph = describe_graph(model)
        self._began = self._settings()
        self.dials = Dials(model)

    def _settings(self) -> dict[str, Any]:
        return self._arguments | settings.describe_model(self._model)

    def as_saved(self) -> dict[str, Any]:
        graph = describe_graph(self._model)
        return {
            "graphs": [graph] if graph == self._graph else [self._graph, graph],
            "began": self._began,
            "settings": self._settings(),
            "dials": self.dials.record(),
        }

    def has_new_rate(self, saved: dict[str, Any]) -> bool:
        return loose_state.rate_path("optimizer") in self.dials.compare(saved["dials"])

    def take_up(
        self, saved: dict[str, Any], afresh: list[str], went_nan: bool
    ) -> tuple[list[str], dict[str, Any]]:
        """Carries a saved run on. Returns what differs, and the values to keep as given."""
        now = self._settings()
        changes = settings.changes(saved["began"], saved["settings"], now)
        self._began = now | {k: v for k, v in saved["began"].items() if k not in changes}
        tuned = tunings(saved["graphs"], now_graph := describe_graph(self._model))
        self._graph = now_graph if tuned else saved["graphs"][0]
        lines = [f"{sentence}; {NEW_IS_USED}" for sentence in [*changes.values(), *tuned]]

        turned = self.dials.compare(saved["dials"])
        keeps = set(map(loose_state.rate_path, afresh)) & set(self.dials.paths())
        for path, dial in turned.items():
            is_rate = path.endswith(loose_state.rate_path(""))
            # A lower rate is the usual cure for NaN.
            if went_nan if is_rate else dial.was_constant:
                keeps.add(path)
            name = "the learning rate" if path == loose_state.rate_path("optimizer") else path
            used = NEW_IS_USED if path in keeps else f"the checkpoint's {dial.saved} is used"
            lines.append(f"{name} was {dial.first} and is now {dial.now}; {used}")
        return lines, {path: self.dials.keep_given(path) for path in keeps}
