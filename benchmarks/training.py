"""Training and prediction with hvdnb, in a real kernel with the widget on, beside the baselines."""

import argparse
import shlex
from contextlib import ExitStack
from functools import partial

import links
from cases import CASES, REAL, SMALL
from contestants import Baseline
from kernel import Notebook, open_notebook
from rounds import compare

STOCK, ONE, MIRRORED = "stock Horovod", "one process", "MultiWorkerMirroredStrategy"
LIMIT, UNTUNED = "no communication", "no communication, untuned"
SLOWEST = "no communication, slowest"
BASELINES = {STOCK: "horovod", MIRRORED: "mirrored", ONE: "one", UNTUNED: "alone"}
BASELINES |= {LIMIT: "tuned", SLOWEST: "tuned"}
FIT, SHARDED, ONE_GROUP = "hvdnb.fit", "hvdnb.fit, sharded", "hvdnb.fit, one group"
OF_SMALL_MODELS = ("hvdnb.fit, no widget", "bare loop", "model.fit", MIRRORED)
FIT_WAYS = (FIT, SHARDED, ONE_GROUP, STOCK, ONE, LIMIT, SLOWEST, UNTUNED, *OF_SMALL_MODELS)


def tasks_of(model: str, options: argparse.Namespace) -> dict[str, tuple[str, ...]]:
    if options.ways or options.quick:
        return {"fit": tuple(options.ways or (FIT, STOCK, LIMIT))}
    if options.hosts:
        return {"fit": (FIT, ONE_GROUP, STOCK, LIMIT)}
    ways = (FIT, SHARDED, STOCK, ONE, LIMIT, SLOWEST, UNTUNED)
    if model in SMALL:
        return {"fit": ways + OF_SMALL_MODELS, "predict": ("hvdnb.predict", LIMIT, UNTUNED)}
    return {"fit": ways}


class Contest:
    """Starts each baseline at its first turn."""

    def __init__(self, notebook: Notebook, options: argparse.Namespace, cleanup: ExitStack) -> None:
        self._notebook, self._options, self._cleanup = notebook, options, cleanup
        place = f"-n {options.workers}"
        if options.hosts:
            place = shlex.join([f"--hosts={options.hosts}", f"--ssh-args={options.ssh_args}"])
        notebook.run(f"%load_ext hvdnb\n%hvd start {place} --gpus none")
        cleanup.callback(notebook.run, "%hvd stop")
        self._cores = notebook.run("import hvdnb", "[p.cpus for p in hvdnb.current()._placements]")
        self._baselines: dict[str, Baseline] = {}

    def turn(self, task: str, model: str, way: str) -> float:
        if way not in BASELINES:
            cell = f"%%hvd -o rate\nimport on_hvdnb\nrate = on_hvdnb.turn({way!r}, {model!r})()"
            return self._notebook.run(cell, "rate")
        kind = BASELINES[way]
        if kind not in self._baselines:
            place = (self._options.hosts, self._options.ssh_args)
            self._baselines[kind] = Baseline(kind, self._cores, self._cleanup, *place)
        return self._baselines[kind].turn(task, model, at_slowest=way == SLOWEST)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--models", nargs="+", choices=CASES)
    parser.add_argument("--ways", nargs="+", choices=FIT_WAYS, help="the first is compared")
    parser.add_argument("--quick", action="store_true", help="five models, three ways, two rounds")
    options = links.parse(parser)
    repeats = options.repeats or (2 if options.quick else 7)
    with ExitStack() as cleanup:
        contest = Contest(cleanup.enter_context(open_notebook()), options, cleanup)
        for model in options.models or (REAL if options.quick else CASES):
            for task, ways in tasks_of(model, options).items():
                table = compare(ways, partial(contest.turn, task, model), repeats)
                print(f"{task} {model}, {repeats} rounds\n{table}\n", flush=True)


if __name__ == "__main__":
    main()
