"""`hvdnb bench`"""

import argparse
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from hvdnb.client.cluster import Cluster
from hvdnb.config.arguments import add_start_options, argument_type, start_options
from hvdnb.config.spec import ClusterSpec
from hvdnb.config.start_line import write_line
from hvdnb.config.values import format_table, parse_count, parse_duration
from hvdnb.errors import UsageError
from hvdnb.launchers.choice import choose_launcher
from hvdnb.tools.bench import suite, tuning
from hvdnb.tools.bench.data import find_records
from hvdnb.tools.bench.workload import MODELS, PARTS, RESNET, Workload

_count = argument_type(parse_count)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", choices=MODELS, help=f"default: {RESNET}")
    add("--batch-size", type=_count, metavar="N", help="per worker (default: 64)")
    add("--image-size", type=_count, metavar="N", help="default: 224 for resnet50, else 28")
    add("--data", metavar="DIR", help="TFRecords, in place of synthetic data; adds top-1 and top-5")
    add("--weights", metavar="FILE", help="Keras weights to start from")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--seconds", type=argument_type(parse_duration), metavar="10", help="to time each part")
    length("--epochs", type=_count, metavar="N", help="train for whole passes over --data")
    add("--only", choices=PARTS, action="append", help="measure just this; may be repeated")
    add("--tune", action="store_true", help="search for the fastest start line")
    add("--json", action="store_true", help="print the results as JSON")
    add_start_options(parser)


def run(arguments: argparse.Namespace) -> int:
    given = {field.name: getattr(arguments, field.name) for field in fields(Workload)}
    workload = Workload(**{name: value for name, value in given.items() if value is not None})
    options, parts = start_options(arguments), arguments.only or list(PARTS)
    spec = ClusterSpec.from_options(options)
    _check(workload, spec)
    if spec.dry_run:
        Cluster(**options).start()
        return 0
    if workload.model == RESNET and set(parts) != {"allreduce"}:
        suite.say("ResNet-50 takes minutes on a few cores; --model deep-conv is quick.")
    # The benchmark's workers end with it, whatever a profile says.
    temporary = options | {"keep": False}
    if arguments.tune:
        document, text = _tune(workload, options, temporary, parts)
    else:
        with suite.started(temporary) as cluster:
            layout = cluster.status()
            results = suite.measure(cluster, workload, parts)
        document, text = results.as_json(), f"{layout}\n\n{results.as_text()}"
    print(json.dumps(document) if arguments.json else text)
    return 0


def _check(workload: Workload, spec: ClusterSpec) -> None:
    if workload.epochs and not workload.data:
        raise UsageError("--epochs needs real data. Add --data DIR, or use --seconds.")
    if spec.framework == "torch" and (workload.data or workload.weights):
        raise UsageError("--data and --weights need TensorFlow. With torch, leave them out.")
    if spec.framework == "torch" and spec.uses_horovod:
        raise UsageError("With torch, the benchmark measures DDP. Leave out --strategy horovod.")
    if spec.container or choose_launcher(spec, Path()).is_remote:
        return  # Only the workers may see the files.
    if workload.data:
        find_records(workload.data)
    if workload.weights and not Path(workload.weights).is_file():
        raise UsageError(f"--weights: there is no file {workload.weights}. Check the path.")


def _tune(
    workload: Workload, options: tuning.Options, temporary: tuning.Options, parts: list[str]
) -> tuple[dict[str, Any], str]:
    part = next((part for part in ("training", "inference") if part in parts), None)
    if part is None:
        raise UsageError("--tune is for training or inference. Leave out --only allreduce.")

    def measure(more: tuning.Options) -> tuning.TuningResult:
        suite.say(f"trying {_flags(more) or 'the options as given'}")
        with suite.started(temporary | more) as cluster:
            suite.prepare(cluster, workload)
            speed = cluster.run(f"on_workers.Bench(workload).{part}()")[0]
            return tuning.TuningResult(
                speed.images_per_second, cluster._placements, cluster._topology
            )

    trials, best = tuning.search(ClusterSpec.from_options(options), measure, part == "training")
    line = write_line(options | best)
    rows = [_row(trial) for trial in trials]
    table = format_table([("options", "workers", "threads", "images/s"), *map(_cells, rows)])
    text = (
        f"{part.capitalize()} of {suite.describe(workload)}\n{table}\n\n"
        f"A change had to gain {tuning.MARGIN - 1:.0%}; a busy machine varies by more. "
        f"The best line:\n{line}"
    )
    return {"version": suite.JSON_VERSION, "part": part, "trials": rows, "best": line}, text


def _flags(options: tuning.Options) -> str:
    return write_line(options).removeprefix(write_line({})).strip()


def _row(trial: tuning.TuningTrial) -> dict[str, Any]:
    outcome = trial.outcome
    return {
        "options": _flags(trial.options),
        "workers": outcome and len(outcome.workers),
        "threads": outcome and outcome.workers[0].threads,
        "images_per_second": outcome and outcome.images_per_second,
        "failure": trial.failure or None,
    }


def _cells(row: dict[str, Any]) -> tuple[object, ...]:
    speed = f"failed: {row['failure']}" if row["failure"] else f"{row['images_per_second']:,.1f}"
    return row["options"] or "as given", row["workers"] or "", row["threads"] or "", speed
