"""Runs generated programs on 1 to 4 workers, and compares each with plain Keras.

python tests/differential/judge.py [COUNT [FIRST_SEED]]
"""

import io
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import redirect_stderr
from typing import NamedTuple

import keras
import numpy as np
import programs
import tensorflow as tf

import hvdnb

TOLERANCE = 1e-5
GOOD = ("equal", "warned of", "refused")


class Verdict(NamedTuple):
    kind: str
    detail: str = ""


def differences(found, expected):
    own, reference = (dict(keras.tree.flatten_with_path(each)) for each in (found, expected))
    if own.keys() != reference.keys():
        return [f"only on one side: {sorted(own.keys() ^ reference.keys())}"]
    return [
        f"{path}: {np.shape(own[path])} for {np.shape(value)}"
        if np.shape(own[path]) != np.shape(value)
        else f"{path} by {np.abs(np.subtract(own[path], value)).max():.2g}"
        for path, value in reference.items()
        if np.shape(own[path]) != np.shape(value)
        or not np.allclose(own[path], value, TOLERANCE, TOLERANCE, equal_nan=True)
    ]


def judge(program, cluster, folder):
    messages = io.StringIO()
    cluster.run(programs.run_on_a_worker, program, folder, background=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            alone = programs.run_alone(program)
    finally:
        try:
            with redirect_stderr(messages):
                by_rank = cluster.wait()
        except hvdnb.CellError as error:
            by_rank, failure = None, str(error)
    if by_rank is None:
        return Verdict("refused" if "UsageError" in failure else "FAILED", failure)
    found = [
        difference
        for rank, results in enumerate(by_rank)
        for difference in differences(results, programs.expected_on(program, rank, alone))
    ]
    said = messages.getvalue()
    if "one process" in said:
        return Verdict("warned of" if found else "FALSE ALARM", said)
    return (
        Verdict("SILENTLY DIFFERENT", "\n".join([*found[:6], said])) if found else Verdict("equal")
    )


def main(count=500, first=0):
    tf.get_logger().setLevel("ERROR")
    drawn = [programs.draw(seed) for seed in range(first, first + count)]
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for workers in sorted({program.workers for program in drawn}):
            with hvdnb.Cluster(workers=workers) as cluster:
                for program in (each for each in drawn if each.workers == workers):
                    try:
                        verdict = judge(program, cluster.start(), folder)
                    except Exception as error:  # Of plain Keras, or a worker's death.
                        verdict = Verdict("BROKEN", repr(error))
                    counts[verdict.kind] += 1
                    print(f"seed {program.seed}: {verdict.kind}", flush=True)
                    if verdict.kind not in GOOD:
                        print(program, verdict.detail, sep="\n", flush=True)
    print(", ".join(f"{number} {kind}" for kind, number in counts.most_common()))
    return int(any(kind not in GOOD for kind in counts))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
