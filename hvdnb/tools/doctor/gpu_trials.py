"""`hvdnb doctor --gpu`: trains on workers of its own, and tries the faults they must survive."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdnb.client.cluster import Cluster
from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import CellError, HvdnbError, Interrupted, UsageError
from hvdnb.launchers.choice import choose_launcher
from hvdnb.placement.gpus import visible_gpus
from hvdnb.tools.doctor.finding import Finding
from hvdnb.tools.doctor.gpu_cells import tensorflow_cells, torch_cells

_SEND = "Please report this, with the file from `hvdnb doctor --gpu --report FILE`."
_TRIAL_SECONDS = 300


def examine_gpus(like: Cluster | None, framework: str = "tensorflow") -> list[Finding]:
    """With the options of `like`, whose own workers and variables are left alone."""
    spec = like._spec if like else ClusterSpec()
    options: dict[str, Any] = vars(spec) | {"name": None, "keep": False}
    if {framework, spec.framework} != {"tensorflow"}:
        options |= {"framework": "torch" if framework == "torch" else None, "strategy": None}
    if not choose_launcher(spec, Path()).is_remote and not like:
        gpus = len(visible_gpus()[0])
        if gpus == 0:
            remedy = "Run it where `nvidia-smi` lists one, or as `%hvd doctor --gpu` after a start."
            return [Finding("gpu start", "problem", "No GPU is visible here.", remedy)]
        if gpus == 1:  # A fault on one rank needs another to survive it.
            options["per_gpu"] = 2
    try:
        with Cluster(**options) as cluster:
            return list(trials(cluster))
    except HvdnbError as error:
        return [Finding("gpu start", "problem", str(error), _SEND)]


def trials(cluster: Cluster) -> Iterator[Finding]:
    cells = torch_cells if cluster._spec.framework == "torch" else tensorflow_cells
    cards = cluster.run(cells.PREPARE)
    notes = {note for info in cluster._session.started().connection.workers for note in info.notes}
    names = ", ".join(dict.fromkeys(card or "CPUs" for card in cards))
    detail = "\n".join([f"{cluster.size} workers compute on {names}.", *sorted(notes)])
    if all(cards):
        yield Finding("gpu start", "ok", detail)
    else:
        yield Finding("gpu start", "problem", detail, "The findings above may name the cause.")
    steps: list[tuple[str, str, Callable[[], object]]] = [
        ("gpu sums", "A grouped allreduce is right.", lambda: None),
        ("gpu fit", "A fit gives the weights of one process.", lambda: cluster.run(cells.FIT)),
        (
            "gpu error",
            "An error on one rank costs no variable.",
            lambda: _fail(cluster, cells.RAISE),
        ),
        ("gpu stop", "An interrupt costs no variable.", lambda: _interrupt(cluster, cells.LOOP)),
        (
            "gpu memory",
            "Running out of memory on one rank costs no variable.",
            lambda: _fail(cluster, cells.OUT_OF_MEMORY),
        ),
    ]
    for check, claim, trial in steps:
        began = time.monotonic()
        deadline = threading.Timer(_TRIAL_SECONDS, cluster.interrupt)
        deadline.start()
        try:
            trial()
            cluster.run(cells.SUM)
        except (HvdnbError, Interrupted) as error:
            if isinstance(error, Interrupted) and deadline.is_alive():
                raise  # The user's own.
            yield Finding(check, "problem", f"This does not hold: {claim}\n{error}", _SEND)
            return
        finally:
            deadline.cancel()
        yield Finding(check, "ok", claim, figures={"seconds": time.monotonic() - began})


def _fail(cluster: Cluster, code: str) -> None:
    with suppress(CellError):
        cluster.run(code)
        raise UsageError("The cell was meant to fail, and did not.")


def _interrupt(cluster: Cluster, loop: str) -> None:
    cluster.run(loop, background=True)
    time.sleep(2)
    cluster.interrupt()
    with suppress(Interrupted):
        cluster.wait()
