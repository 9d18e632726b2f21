"""One process of a baseline: `baseline.py KIND WORKERS`. It runs plain Keras.

For each line `TASK MODEL` on standard input it takes a turn, and prints its rows per second and
the ids of the baseline's processes.
"""

import functools
import os
import sys
from typing import Any

KIND, WORKERS = sys.argv[1], int(sys.argv[2])
CORES = len(os.sched_getaffinity(0))
# As a careful user would: the process is bound, and the thread pools should match.
os.environ["OMP_NUM_THREADS"] = str(CORES)

if KIND in ("one", "tuned"):
    # The threads and kernels of a worker on these cores.
    from hvdnb.backends.horovod_tf import tensorflow_setup

    os.environ.update(TF_NUM_INTRAOP_THREADS=str(CORES), TF_NUM_INTEROP_THREADS=str(min(2, CORES)))
    tensorflow_setup.tune_for_cpu()
    tensorflow_setup.repair_cpu_kernels()

import image_pipelines  # noqa: E402
import tensorflow as tf  # noqa: E402
import timing  # noqa: E402
from cases import PREDICTION_LENGTH  # noqa: E402

RANK, PROCESSES = 0, [os.getpid()]
if KIND == "horovod":
    import horovod.tensorflow as hvd

    hvd.init()
    RANK, PROCESSES = hvd.rank(), hvd.allgather_object(os.getpid())
elif KIND == "mirrored":
    strategy = tf.distribute.MultiWorkerMirroredStrategy()


def averaging(optimizer: Any) -> Any:
    """Horovod's DistributedOptimizer averages nothing under Keras 3. These are the calls that it
    makes under Keras 2."""
    apply = optimizer.apply
    optimizer.apply = lambda grads, weights: apply(list(map(hvd.allreduce, grads)), weights)
    return optimizer


@functools.cache
def fit(name: str) -> timing.Turn:
    if KIND == "mirrored":
        return mirrored_loop(name)
    optimizer = timing.optimizer(name)
    model = timing.compiled(name, averaging(optimizer) if KIND == "horovod" else optimizer)
    data = timing.batches(model, name, WORKERS if KIND == "one" else 1, RANK)
    call = functools.partial(model.fit, data, shuffle=False, verbose=0)
    return timing.timed_epoch(call, timing.rows(name, 1 if KIND in ("alone", "tuned") else WORKERS))


def mirrored_loop(name: str) -> timing.Turn:
    """Keras 3 cannot fit under this strategy."""
    with strategy.scope():
        model = timing.compiled(name, timing.optimizer(name))
        model.optimizer.build(model.trainable_weights)
    step = timing.gradient_step(model, model.optimizer)  # Keras divides the loss by the replicas.
    everywhere = tf.function(lambda x, y: strategy.run(step, (x, y)))
    data = list(timing.batches(model, name))
    return timing.timed_call(lambda: [everywhere(*b) for b in data], timing.rows(name, WORKERS))


@functools.cache
def predict(name: str) -> timing.Turn:
    model = timing.compiled(name, timing.optimizer(name))
    data = timing.batches(model, name).repeat(PREDICTION_LENGTH)
    call = functools.partial(model.predict, data, verbose=0)
    return timing.timed_call(call, timing.rows(name, PREDICTION_LENGTH))


def next_order() -> list[str]:
    if KIND != "horovod":
        return sys.stdin.readline().split()
    return hvd.broadcast_object(sys.stdin.readline().split() if RANK == 0 else [])


while order := next_order():
    rate = {"fit": fit, "predict": predict, "pipeline": image_pipelines.turn}[order[0]](order[1])()
    if RANK == 0:
        print(rate, *PROCESSES, flush=True)
