"""Training, the debugger and sweeps, with both frameworks, through each launcher."""

import importlib.util

import pytest
from sandbox import require
from support import long
from torch_programs import DISTANCE, MODELS, PRELUDE

pytestmark = pytest.mark.system

OTHERS = ["slurm", "pbs", "apptainer", "kubernetes"]

TORCH_TRIAL = """
model = DDP(make()); optimizer = torch.optim.Adam(model.parameters(), 0.01)
train(model, optimizer, steps)
found = hvd.size(), distance(model, optimizer) < 1e-5"""
KERAS = """%%hvd
import keras, numpy as np
r = hvd.rank()
x = np.random.default_rng(0).normal(size=(24, 4)).astype("float32"); y = x.sum(1, keepdims=True)
def make():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]); model.compile("sgd", "mse")
    return model"""
KERAS_TRIAL = """
model, alone = make(), make()
hvdnb.fit(model, x, y, 8 // hvd.size(), epochs=steps, shuffle=False, verbose=0)
for start in [0, 8, 16] * steps:
    kernel, bias = alone.get_weights(); rows = x[start : start + 8]
    error = (rows @ kernel + bias - y[start : start + 8]) * 2 / 8
    alone.set_weights([kernel - 0.01 * rows.T @ error, bias - 0.01 * error.sum(0)])
found = hvd.size(), all(abs(a - b).max() < 1e-5 for a, b in zip(model.get_weights(), alone.get_weights()))"""


def assert_trials_equal_one_process(notebook, trial):
    for group in (1, 2):
        notebook.ok(f"%%hvd --sweep steps=2,3 --per-trial {group} -o found{trial}")
        assert notebook.result("found") == [(group, True)] * 2
    notebook.ok("%%hvd --sweep n=1,2 -o where\nimport socket; where = socket.gethostname()")
    assert len(set(notebook.result("where"))) == 2


@pytest.mark.parametrize("launcher", ["ssh", *map(long, OTHERS)])
def test_pytorch(launched):
    require(importlib.util.find_spec("torch"), "PyTorch")
    notebook, start = launched
    notebook.ok(f"{start} --framework torch")
    notebook.ok(f"%%hvd\n{PRELUDE}{MODELS['ddp']}")

    failing = "%%hvd\ntrain(model, optimizer, 9, lambda at: r and at == 'forward' and 1 / 0)"
    assert "rank 1 failed" in notebook.run(failing).error
    said = notebook.ok("%hvd debug", ["p at", "u", "all own.start", "rank 0", "q"])
    assert said.prompts == ["(Pdb rank 1) "] * 4 + ["(Pdb rank 0) "]
    assert "'forward'" in said.text and "rank 0: 0\nrank 1: 1\n" in said.text

    # Rank 0 waits inside DDP's backward pass meanwhile.
    stops = "def stop(at):\n    if r and at == 'forward' and steps_of(optimizer) == 2:\n        breakpoint()\n        pass"
    said = notebook.ok(f"%%hvd\n{stops}\ntrain(model, optimizer, 4, stop)", ["all r", "c"])
    assert "rank 0: 0\nrank 1: 1\n" in said.text

    assert_trials_equal_one_process(notebook, TORCH_TRIAL)
    assert [(steps, off < 1e-5) for steps, off in notebook.on_workers(DISTANCE)] == [(4, True)] * 2


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["ssh", *OTHERS])
def test_tensorflow(launched):
    notebook, start = launched
    notebook.ok(start)
    notebook.ok(KERAS)

    failing = "%%hvd\nbatch = np.ones((2, 4 + r))\nhvd.allreduce(batch @ np.ones(4))"
    assert "rank 1 failed" in notebook.run(failing).error
    said = notebook.ok("%hvd debug", ["all batch.shape", "q"])
    assert "rank 0: (2, 4)\nrank 1: (2, 5)\n" in said.text

    cell = "%%hvd\nmine = 1.0\nif r: breakpoint()\nprint(float(hvd.allreduce(np.array(mine), op=hvd.Sum)))"
    assert notebook.ok(cell, ["mine = 41.0", "c"]).text.endswith("42.0\n")

    assert_trials_equal_one_process(notebook, KERAS_TRIAL)
