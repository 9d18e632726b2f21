"""Notebooks and commands for the tests of batch jobs."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import nbformat
import numpy as np
import psutil
from nbformat import v4

from hvdnb.cli.main import main

HVDNB = [sys.executable, "-m", "hvdnb"]
SECONDS = 280

# A linear model under plain SGD, whose exact result `sgd_in_one_process` works out in NumPy.
DATA = """\
import numpy as np
x = np.random.default_rng().normal(size=(32, 3)).astype("float32")
y = x.sum(axis=1, keepdims=True)
np.save("x.npy", x)"""
MODEL = """\
import keras
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
model.compile(keras.optimizers.SGD(0.01), "mse")"""
# Rank 0 stays in step 3 until the rank has been asked to stop; the file `held` says so.
HOLDING_FIT = f"""\
{MODEL}
import os, time
from hvdnb.worker.context import worker
class Hold(keras.callbacks.Callback):
    def on_train_batch_end(self, step, logs=None):
        if step == 2 and hvd.rank() == 0 and not os.path.exists("held"):
            open("held", "w").close()
            while not worker().supervisor.job.interrupts:
                time.sleep(0.01)
            time.sleep(float(os.environ.get("SLOW_STEP", 0)))
hvdnb.fit(model, x, y, epochs=2, batch_size=4, shuffle=False, checkpoint="saved", callbacks=[Hold()])
if hvd.rank() == 0:
    import numpy as np
    np.save("w.npy", model.get_weights()[0])"""


def assert_trained_as_one_process(folder, epochs):
    x, weights = np.load(folder / "x.npy"), np.zeros((3, 1))
    for _ in range(epochs):
        for batch in np.split(x, 4):
            error = batch @ weights - batch.sum(axis=1, keepdims=True)
            weights -= 0.01 * 2 * batch.T @ error / len(batch)
    np.testing.assert_allclose(np.load(folder / "w.npy"), weights, atol=1e-5, rtol=0)


def saved_steps(folder):
    states = sorted(folder.glob("saved/checkpoint-*/state.json"))
    return [json.loads(state.read_text())["fit"]["total_steps"] for state in states]


def write_notebook(folder, *cells, name="job.ipynb"):
    cells = [v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    nbformat.write(v4.new_notebook(cells=cells), folder / name)
    return folder / name


def export(notebook, target, *options):
    """Returns the file that the command has written."""
    output = Path(notebook).with_suffix(".py" if target == "script" else f".{target}")
    assert main(["export", str(notebook), "--to", target, "-o", str(output), *options]) == 0
    return output


@contextmanager
def started(command, folder, **variables):
    """Yields a process whose output is in its `log`. Nothing of it outlives the block."""
    log = folder / f"log-{len(list(folder.glob('log-*')))}"
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=os.environ | as_root | path | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    process.log = log
    try:
        yield process
    finally:
        if process.poll() is None:
            print(log.read_text())
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
            process.wait()


def finished(command, folder, **variables):
    """The exit status and the output."""
    with started(command, folder, **variables) as process:
        return process.wait(SECONDS), process.log.read_text()
